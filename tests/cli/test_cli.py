import json
import os
import re
import signal
import subprocess
import sys

import pytest

import jaxops
from jaxops import _cli
from tests.models import scripted, tiny
from tests.models.scripted import REPLY

# `python -m jaxops`, with Ctrl-C restored: a shell's background jobs start with it ignored.
LAUNCH = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    "runpy.run_module('jaxops', run_name='__main__')"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(scripted.write(tmp_path_factory.mktemp("a model")))


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command in this process, which must not get its compile cache."""
    monkeypatch.setattr(_cli.loading, "_keep_compiled_programs", lambda: None)

    def run(*arguments):
        try:
            status = _cli.main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_text_goes_to_stdout_as_it_is_and_speed_to_stderr(run, folder):
    status, out, err = run("generate", "-m", folder, "-p", "[bold]{hi}")
    assert (status, out) == (0, REPLY + "\n")
    assert re.fullmatch(r"prompt: 29 tokens, \S+ tokens/s; decode: 21 tokens, \S+ tokens/s\n", err)


def test_json_is_one_object_with_the_completions_fields(run, folder):
    _, out, _ = run("generate", "-m", folder, "-p", "hi", "-n", "3", "--json")
    completion = json.loads(out)
    assert completion.pop("stats")["prompt_tokens"] == 21
    assert completion == {"text": "[b]", "tokens": [*b"[b]"], "finish_reason": "length"}


def test_every_flag_reaches_its_setting(run, folder, monkeypatch):
    def generate(model, prompt, **settings):
        raise ValueError(json.dumps(settings | {"format": model.embedding.format}))

    monkeypatch.setattr(jaxops, "generate", generate)
    flags = (
        "--json --raw -n 5 -c 99 -r a --stop b --ignore-eos --temp 0.5 --top-k 3 --typical 0.6 "
        "--top-p 0.7 --min-p 0.1 --temp-last -s 4 -l 7+1.5 -l 8-2 -t 1 -tb 2 -ctk bf16 "
        "--quantize q4_0"
    )
    _, _, err = run("generate", "-m", folder, "-p", "hi", *flags.split())
    assert json.loads(err.removeprefix("jaxops: error: ")) == {
        "chat": False,
        "max_new_tokens": 5,
        "context_size": 99,
        "stop": ["a", "b"],
        "ignore_eos": True,
        "temperature": 0.5,
        "top_k": 3,
        "typical_p": 0.6,
        "top_p": 0.7,
        "min_p": 0.1,
        "temperature_last": True,
        "seed": 4,
        "logit_bias": {"7": 1.5, "8": -2},
        "threads": 1,
        "threads_batch": 2,
        "cache_dtype": "bf16",
        "format": "q4_0",
    }


def test_a_model_without_a_template_continues_the_prompt(run, tmp_path):
    folder = str(scripted.write(tmp_path, chat_template=None))
    status, out, err = run("generate", "-m", folder, "-p", "twenty bytes up to <s")
    assert (status, out) == (0, ">.!\n") and "no chat template" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-c", "4"], "more than the context size of 4"),
        (["-m", "/no/such/[folder]"], "/no/such/[folder] is neither"),
        (["--quantize", "q3"], "quantize must be one of"),
        (["--top-p", "2"], "top_p must be"),
        (["-n", "many"], "invalid int value: 'many'"),
        (["-l", "5"], "198+1.5"),
        (["-ctk", "f16", "-ctv", "f32"], "-ctk and -ctv must be the same"),
        (["--colour"], "unrecognized arguments: --colour"),
    ],
)
def test_a_mistake_gets_one_line(run, folder, flags, message):
    status, out, err = run("generate", "-m", folder, "-p", "hi", *flags)
    assert status != 0 and out == ""
    assert message in err and err.count("\n") == 1


def test_a_model_without_a_tokenizer_gets_one_line(run, tmp_path):
    status, _, err = run("generate", "-m", str(tiny.write(tmp_path, "llama")), "-p", "hi")
    assert (status, err) == (1, f"jaxops: error: {tmp_path} has no tokenizer.json\n")


def test_info(run):
    assert json.loads(run("info", "--json")[1]) == jaxops.info()
    assert re.search(r"^cpu kernels .*rms_norm", run("info")[1], re.M)


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.mark.parametrize(("ending", "status"), [("closed pipe", 141), ("Ctrl-C", 130)])
def test_an_endless_reply_ends_quietly(folder, caches, ending, status):
    environment = os.environ | {"XDG_CACHE_HOME": str(caches), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = ["generate", "-m", folder, "--raw", "-p", "z", "-n", "-1", "-c", "1000000"]
    with subprocess.Popen(
        [sys.executable, "-c", LAUNCH, *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment,
    ) as process:
        try:
            assert process.stdout.read(3) == b"zzz"
            if ending == "Ctrl-C":
                process.send_signal(signal.SIGINT)
            else:
                process.stdout.close()
            assert process.wait(60) == status
            assert process.stderr.read().strip() == b""
        finally:
            process.kill()
    assert any((caches / "jaxops").iterdir())
