import io
import json
import os
import re
import signal
import subprocess
import sys

import huggingface_hub.constants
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
        formats = {"format": model.embedding.format, "draft": settings["draft"].embedding.format}
        raise ValueError(json.dumps(settings | formats))

    monkeypatch.setattr(jaxops, "generate", generate)
    flags = (
        "--json --raw -n 5 -c 99 -r a --stop b --ignore-eos --temp 0.5 --top-k 3 --typical 0.6 "
        "--top-p 0.7 --min-p 0.1 --temp-last -s 4 -l 7+1.5 -l 8-2 -t 1 -tb 2 -ctk bf16 "
        "--quantize q4_0 --repeat-penalty 1.1 --frequency-penalty 0.2 --presence-penalty -0.3 "
        "--repeat-last-n 64 --mirostat 2 --mirostat-ent 4 --mirostat-lr 0.25 --cfg-scale 1.5 "
        "--cfg-negative-prompt no --draft-max 6 -td 3 -tbd -1"
    )
    _, _, err = run("generate", "-m", folder, "-md", folder, "-p", "hi", *flags.split())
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
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "presence_penalty": -0.3,
        "penalty_window": 64,
        "mirostat": 2,
        "tau": 4,
        "eta": 0.25,
        "guidance_scale": 1.5,
        "negative_prompt": "no",
        "draft": "q4_0",
        "draft_tokens": 6,
        "threads_draft": 3,
        "threads_batch_draft": -1,
    }


def test_drafts_are_counted(run, folder):
    flags = "--raw", "-p", f":{REPLY}:", "-md", "ngram", "--draft-max", "3"
    _, out, err = run("generate", "-m", folder, *flags)
    assert out == REPLY + "\n" and err.endswith("; drafted: 18 tokens, 15 accepted\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_is_read_as_people_save_it(run, folder, tmp_path, monkeypatch, encoding):
    def generate(model, prompt, **settings):
        raise ValueError(json.dumps([prompt, settings["negative_prompt"]]))

    monkeypatch.setattr(jaxops, "generate", generate)
    path = tmp_path / "a prompt.txt"
    path.write_bytes("é 日\r\n[b]\r\n".encode(encoding))
    flags = "-f", str(path), "--cfg-negative-prompt-file", str(path), "-sys", "{x}", "--json"
    _, _, err = run("generate", "-m", folder, *flags)
    messages = [{"role": "system", "content": "{x}"}, {"role": "user", "content": "é 日\n[b]\n"}]
    assert json.loads(err.removeprefix("jaxops: error: ")) == [messages, "é 日\n[b]\n"]


def test_a_bad_prompt_file_gets_one_line(run, folder, tmp_path):
    path = tmp_path / "prompt"
    assert re.fullmatch(r".*No such file.*prompt'\n", run("generate", "-f", str(path))[2])
    path.write_bytes("café au lait".encode("latin-1"))
    status, _, err = run("generate", "-f", str(path))
    assert (status, err) == (1, f"jaxops: error: {path} is not UTF-8 text: see byte 3\n")


def test_chat_answers_each_line_and_keeps_its_cache(run, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\N{BYTE ORDER MARK}[b]{x}\r\n\r\n<|eot|>\n"))
    status, out, err = run("chat", "-m", folder)
    assert (status, out) == (0, f"{REPLY}\n" * 2)
    # The template names the reply's role as it began it. The end token's spelling is seven bytes.
    assert re.findall(r"prompt: (\d+)", err) == ["25", "26"]


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(run, folder, monkeypatch):
    show_reply = _cli.output.show_reply

    def interrupted(pieces):
        yield next(pieces)
        signal.raise_signal(signal.SIGINT)
        yield from pieces

    handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(_cli.output, "show_reply", lambda pieces: show_reply(interrupted(pieces)))
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\nb\n"))
    status, out, _ = run("chat", "-m", folder, "-l", "122+99")
    assert status == 0 and re.fullmatch(r"(z{1,2}\n){2}", out)
    assert signal.getsignal(signal.SIGINT) == handler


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
        (["--top-p", "2"], "--top-p: top_p must be"),
        (["--temp", "nan"], "--temp: temperature must be"),
        (["--mirostat", "3"], "--mirostat: mirostat must be"),
        (["-f", __file__], "not allowed with"),
        (["--raw", "-sys", "x"], "-sys needs the chat template"),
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
    assert (status, err) == (1, f"jaxops: error: {tmp_path} has no tokenizer\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
def test_a_full_disk_gets_one_line(run, folder, monkeypatch):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        status, _, err = run("generate", "-m", folder, "-p", "[bold]{hi}")
    assert (status, err) == (1, "jaxops: error: [Errno 28] No space left on device\n")


def test_no_network_gets_one_line(run, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    status, _, err = run("generate", "-m", "nobody/nothing", "-p", "hi")
    assert status == 1 and re.fullmatch(r".*nobody/nothing .*could not be fetched.*\n", err)


def test_output_that_lacks_a_character_gets_a_question_mark(run, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert run("generate", "-m", folder, "-p", "[bold]{hi}")[0] == 0
    assert sys.stdout.buffer.getvalue().decode("latin-1") == "[b]é{x} ??<s>.!\n"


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
            [about_the_context] = process.stderr.read().strip().splitlines()
            assert about_the_context.endswith(b"may be poor")
        finally:
            process.kill()
    assert any((caches / "jaxops").iterdir())
