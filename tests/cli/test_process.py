"""What only a process of its own shows: signals, closed streams and the compile cache."""

import os
import re
import signal
import threading

import pytest

from tests.files import test_hub
from tests.models.scripted import REPLY

hub = test_hub.hub


def interrupt_at(process, sign):
    """Sends Ctrl-C once stderr has shown the `sign`, and gives what stderr shows after."""
    assert any(sign in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    rest = process.stderr.read()
    assert process.wait(120) == 130
    return rest


@pytest.mark.parametrize("start", ["module", "script"])
def test_ctrl_c_while_importing(launch, folder, tmp_path, start):
    script = tmp_path / "jaxops"
    script.write_text("from jaxops._cli import main; exit(main())")
    program = ["-m", "jaxops"] if start == "module" else [script]
    process = launch("-X", "importtime", *program, "generate", "-m", folder, "-p", "hi")
    assert b"Traceback" not in interrupt_at(process, b"numpy")


def test_ctrl_c_while_compiling(launch, folder):
    noisy = {"JAX_LOG_COMPILES": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    process = launch("-m", "jaxops", "generate", "-m", folder, "-p", "hi", env=noisy)
    assert b"Traceback" not in interrupt_at(process, b"MLIR module conversion jit(step)")


def test_ctrl_c_while_downloading(launch, hub, tmp_path, monkeypatch):
    asked, ended, answer = threading.Event(), threading.Event(), test_hub.Hub.answer

    def stall(request, *reply):
        if request.command == "GET" and request.path.endswith(".gguf"):
            asked.set()
            ended.wait(120)
        else:
            answer(request, *reply)

    monkeypatch.setattr(test_hub.Hub, "answer", stall)
    test_hub.publish(hub, "m-F16.gguf")
    home = tmp_path / "home"
    home.mkdir()
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    process = launch("-m", "jaxops", "quantize", "owner/name", home / "out", "f16", env=environment)
    assert asked.wait(120)
    process.send_signal(signal.SIGINT)
    ending = process.stderr.read(), process.wait()
    ended.set()
    assert ending == (b"", 130) and os.listdir(home) == ["hub"]
    assert not list(home.rglob("*.*.incomplete"))  # Older clients resume theirs, named otherwise.


def test_the_library_leaves_ctrl_c_alone(launch, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").write_text("import jaxops")
    check = "import signal; print(signal.getsignal(2) is signal.default_int_handler)"
    (tmp_path / "app" / "__main__.py").write_text(check)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert launch("-m", "app", "jaxops", env={"PYTHONPATH": path}).stdout.read() == b"True\n"


@pytest.mark.parametrize(("ending", "status"), [("closed pipe", 141), ("Ctrl-C", 130)])
def test_an_endless_reply_ends_quietly(launch, folder, ending, status):
    flags = "-m", folder, "--raw", "-p", "z", "-n", "-1", "-c", "1000000"
    process = launch("-m", "jaxops", "generate", *flags)
    assert process.stdout.read(3) == b"zzz"
    if ending == "Ctrl-C":
        process.send_signal(signal.SIGINT)
    else:
        process.stdout.close()
    assert process.wait(120) == status
    [about_the_context] = process.stderr.read().splitlines()
    assert about_the_context.endswith(b"may be poor")


def test_closed_streams_are_no_obstacle(launch, folder):
    command = "-m", "jaxops", "generate", "-m", folder, "-p", "hi"
    process = launch(*command, shell="exec <&- 2>&-")
    assert (process.stdout.read().decode(), process.wait()) == (REPLY + "\n", 0)
    process = launch("-m", "jaxops", "info", shell="exec >&-")
    assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_second_run_traces_and_compiles_nothing(launch, folder, tmp_path):
    def log_of(shell="", **settings):
        command = "-m", "jaxops", "generate", "-m", folder, "--quantize", "q8_0", "-p", "hi"
        process = launch(*command, shell=shell, env={"XDG_CACHE_HOME": str(tmp_path)} | settings)
        out, err = process.communicate()
        assert (process.returncode, out.decode()) == (0, REPLY + "\n")
        return err.decode()

    (tmp_path / "jaxops").mkdir()
    with open(tmp_path / "jaxops" / "old-0.program", "wb") as old:
        old.truncate(64 << 20)
    assert log_of("ulimit -f 8").startswith("prompt:")
    sizes = [file.stat().st_size for file in (tmp_path / "jaxops").iterdir()]
    assert max(sizes) < 4096  # The old entry has gone, and none was left half written.
    assert log_of().startswith("prompt:")
    log = log_of(JAX_LOG_COMPILES="1", PYTHONPROFILEIMPORTTIME="1")
    traced = re.findall(r"Finished tracing (?:\+ transforming )?(\w+)", log)
    assert set(traced) == {"_trace_context"} and "MLIR" not in log
    assert not re.search(r"\| +(rich|jinja2|huggingface_hub)\n", log)
