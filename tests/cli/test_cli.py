import io
import json
import os
import re
import sys

import huggingface_hub.constants
import jax
import pytest

import jaxops
from jaxops import _cli
from tests.models import scripted, tiny
from tests.models.scripted import REPLY


def test_text_goes_to_stdout_as_it_is_and_speed_to_stderr(run, folder):
    status, out, err = run("generate", "-m", folder, "-p", "[bold]{hi}")
    assert (status, out) == (0, REPLY + "\n")
    assert re.fullmatch(r"prompt: 29 tokens, \S+ tokens/s; decode: 21 tokens, \S+ tokens/s\n", err)


def test_json_is_one_object_with_the_completions_fields(run, folder):
    _, out, _ = run("generate", "-m", folder, "-p", "hi", "-n", "3", "--json")
    completion = json.loads(out)
    assert completion.pop("stats")["prompt_tokens"] == 21
    assert completion == {"text": "[b]", "tokens": [*b"[b]"], "finish_reason": "length"}


def test_an_adapter_and_a_revision_are_the_models_and_not_the_drafts(
    run, folder, tmp_path, monkeypatch
):
    def generate(model, prompt, draft, **settings):
        raise ValueError(f"{model.adapters} {draft.adapters}")

    tiny.adapter(jaxops.load(folder), "0.mlp.up_proj").save(tmp_path)
    monkeypatch.setattr(jaxops, "generate", generate)
    flags = "generate", "-m", folder, "-md", folder, "-p", "hi", "--json"
    assert run(*flags, "--lora", str(tmp_path))[2].endswith("(LoRA(1 matrices),) ()\n")
    assert "so it has no revision 'v1'" in run(*flags, "--revision", "v1")[2]


def test_every_flag_reaches_its_setting(run, folder, monkeypatch):
    def generate(model, prompt, **settings):
        formats = {
            "format": model.weights.embedding.format,
            "draft": settings["draft"].weights.embedding.format,
        }
        raise ValueError(json.dumps(settings | formats))

    monkeypatch.setattr(jaxops, "generate", generate)
    flags = (
        "--json --raw -n 5 -c 99 -r a --stop b --ignore-eos --temp 0.5 --top-k 3 --typical 0.6 "
        "--top-p 0.7 --min-p 0.1 --temp-last -s 4 -l 7+1.5 -l 8-2 -t 1 -tb 2 -ctk bf16 -ctv bf16 "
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


@pytest.mark.parametrize(
    ("flags", "setting", "value"),
    [
        ("--predict 7", "max_new_tokens", 7),
        ("--n_predict=7", "max_new_tokens", 7),
        ("-n -2", "max_new_tokens", sys.maxsize),
        ("--top_k 3", "top_k", 3),
        ("--top-k -1", "top_k", 0),
        ("--reverse-prompt --- -r a_b=c", "stop", ["---", "a_b=c"]),
        ("--presence-penalty -1e-3", "presence_penalty", -0.001),
        ("--repeat-last-n -1", "penalty_window", sys.maxsize),
        ("-l 7+1.5 -l 7+1", "logit_bias", {7: 2.5}),
        ("--spec-draft-model ngram", "draft", "ngram"),
        ("--spec-draft-threads 1", "threads_draft", 1),
        ("-no-cnv", "chat", False),
        ("-ctk f16", "cache_dtype", "f16"),
    ],
)
def test_a_flag_means_what_it_does_in_llama_cpp(request_of, flags, setting, value):
    assert request_of("-p", "hi", *flags.split())[setting] == value


@pytest.mark.parametrize("command", ["generate -p hi", "chat", f"perplexity -f {__file__}"])
def test_hf_names_the_model_which_loads_on_the_threads_given(run, monkeypatch, command):
    def load(source, **_):
        raise ValueError(f"{source} on {jaxops.info()['threads']}")

    monkeypatch.setattr(jaxops, "load", load)
    ending = run(*command.split(maxsplit=2), "-hf", "a/b:Q4_K_M", "-t", "7")
    assert ending == (1, "", "jaxops: error: a/b:Q4_K_M on 7\n")


@pytest.mark.parametrize(
    "command", ["", "generate", "chat", "perplexity", "quantize", "tune", "info"]
)
def test_an_unknown_flag_is_named(run, command):
    for flag in "-ngl", "-mli", "-fa", "-hff", "-cnv", "-sp", "-tx", "--top", "--no_mmap":
        status, out, err = run(*command.split(), flag, "0")
        assert (status, out) == (2, "")
        assert re.fullmatch(rf"jaxops: error: unrecognized arguments: {flag} \(.*\)\n", err)


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("-l 122+99", "cut at 256 tokens; -n sets"),
        ("-n 3 --json", "cut at 3 tokens; -n sets"),
        ("-c 24", "cut by the context size of 24 tokens, not by -n; -c sets"),
    ],
)
def test_a_reply_that_is_cut_says_by_which_flag(run, folder, flags, notice):
    status, _, err = run("generate", "-m", folder, "-p", "hi", *flags.split())
    assert status == 0 and notice in err


def test_the_loading_bar_waits_for_any_download_and_leaves_nothing(run, monkeypatch):
    def load(source, progress, **_):
        print("downloaded", file=sys.stderr)
        progress(0.5)
        raise ValueError("damaged")

    monkeypatch.setattr(jaxops, "load", load)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(_cli.loading.progress, "_PATIENCE_SECONDS", 60)
    assert run("generate", "-p", "hi")[2] == "downloaded\njaxops: error: damaged\n"
    monkeypatch.setattr(_cli.loading.progress, "_PATIENCE_SECONDS", 0)
    _, _, err = run("generate", "-p", "hi")
    erased = re.escape("\x1b[2K")
    assert re.fullmatch(f"downloaded\n.*Loading.*{erased}jaxops: error: damaged\n", err, re.S)


def test_drafts_are_counted(run, folder):
    flags = "--raw", "-p", f":{REPLY}:", "-md", "ngram", "--draft-max", "3"
    _, out, err = run("generate", "-m", folder, *flags)
    assert out == REPLY + "\n" and err.endswith("; drafted: 18 tokens, 15 accepted\n")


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
        (["--raw", "-sys", "x"], "-sys needs the chat template"),
        (["-n", "many"], "invalid int value: 'many'"),
        (["-l", "5"], "198+1.5"),
        (["-ctk", "f16", "-ctv", "f32"], "-ctk and -ctv must be the same"),
        (["-ctk", "q8_0"], "got -ctk q8_0 and -ctv f16"),
        (["-ctv", "q8_0"], "got -ctk f16 and -ctv q8_0"),
        (["-hf", "a/b"], "not allowed with argument -m"),
        (["-sys", "--raw"], "-sys needs a value"),
        (["-n"], "-n needs a value"),
        (["-e", "-r", r"\xff"], "are not UTF-8"),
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


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
def test_a_full_stderr_does_not_cost_the_reply(run, folder, monkeypatch):
    with open("/dev/full", "w", buffering=1) as full:
        monkeypatch.setattr(sys, "stderr", full)
        assert run("generate", "-m", folder, "-p", "hi")[:2] == (0, REPLY + "\n")


def test_no_network_gets_one_line(run, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    status, _, err = run("generate", "-m", "nobody/nothing", "-p", "hi")
    assert status == 1 and re.fullmatch(r".*nobody/nothing .*could not be fetched.*\n", err)


def test_output_that_lacks_a_character_gets_a_question_mark(run, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert run("generate", "-m", folder, "-p", "[bold]{hi}")[0] == 0
    assert sys.stdout.buffer.getvalue().decode("latin-1") == "[b]é{x} ??<s>.!\n"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it would tune the GPU")
def test_tune_without_a_gpu_says_so_and_succeeds(run):
    assert run("tune") == (0, "JAX has no GPU here, so there is nothing to tune.\n", "")
    status, out, _ = run("tune", "--json")
    assert (status, json.loads(out), jaxops.info()["advice"]) == (0, {"gpus": []}, None)


def test_info(run):
    assert json.loads(run("info", "--json")[1]) == jaxops.info()
    assert re.search(r"^cpu kernels .*rms_norm", run("info")[1], re.M)


def test_a_reply_keeps_to_a_schema_or_a_grammar(run, folder, tmp_path):
    (file := tmp_path / "g.gbnf").write_text('root ::= "a\\tb"\r\n', "utf-8-sig")
    for flags, text in [
        (["-j", '{"const": [1, 2]}'], "[1, 2]"),
        (["-e", "--grammar-file", str(file)], "a\tb"),
        (["--regex", r"x\d{0}\."], "x."),
    ]:
        assert run("generate", "-m", folder, "-p", "hi", *flags)[:2] == (0, f"{text}\n")


def test_reasoning_goes_to_stderr(run, folder, pipe_in):
    flags = "-m", folder, "--regex", "<think>Hm</think>Yes"
    pipe_in(b"hi\n")
    for command in ["chat"], ["generate", "-p", "hi"]:
        _, out, err = run(*command, *flags)
        assert out == "Yes\n" and err.startswith("Hm\n\nprompt: ")
    completion = json.loads(run("generate", "-p", "hi", "--json", *flags)[1])
    assert (completion["text"], completion["reasoning"]) == ("Yes", "Hm")
