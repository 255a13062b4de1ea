import contextlib
import os
import signal
import subprocess
import sys

import pytest

import jaxops
from jaxops import _cli
from tests.models import scripted


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return str(scripted.write(tmp_path_factory.mktemp("a model")))


@pytest.fixture
def pipe_in(monkeypatch):
    """Makes stdin a pipe that holds these bytes."""
    with contextlib.ExitStack() as stack:

        def pipe_in(data):
            reader, writer = os.pipe()
            os.write(writer, data)
            os.close(writer)
            monkeypatch.setattr(sys, "stdin", stack.enter_context(open(reader)))

        yield pipe_in


@pytest.fixture
def request_of(run, folder, monkeypatch):
    """The prompt and the settings that `jaxops generate` makes of these flags."""
    requests = []

    def stream(model, prompt, **settings):
        requests.append({"prompt": prompt} | settings)
        raise ValueError("recorded")

    def request_of(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(jaxops, "stream", stream, raising=False)
            _, _, err = run("generate", "-m", folder, *map(str, flags))
        assert err == "jaxops: error: recorded\n"
        return requests.pop()

    return request_of


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture
def launch(caches):
    """Starts Python with these arguments, and by default with pipes for stdout and stderr."""
    with contextlib.ExitStack() as stack:

        def launch(*arguments, shell="", env=(), **streams):
            environment = os.environ | {"XDG_CACHE_HOME": str(caches), "JAX_PLATFORMS": "cpu"}
            for name in "JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE":
                environment.pop(name, None)
            pipes = {"stdin": subprocess.DEVNULL} | dict.fromkeys(
                ["stdout", "stderr"], subprocess.PIPE
            )
            # A shell's background jobs start with Ctrl-C ignored, and a child would inherit that.
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            process = subprocess.Popen(
                ["sh", "-c", f'{shell}\nexec "$@"', "sh", sys.executable, *map(str, arguments)],
                env=environment | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | dict(env),
                **pipes | streams,
            )
            signal.signal(signal.SIGINT, previous)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield launch


@pytest.fixture
def run(capsys, monkeypatch, quick_compiles):
    """Runs the command in this process, which must not get its compile cache."""
    monkeypatch.setattr(_cli.loading.compile_cache, "enable", lambda: None)

    def run(*arguments):
        try:
            status = _cli.main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
