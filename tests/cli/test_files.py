import json
import signal

import jax
import numpy as np
import pytest

import jaxops
from jaxops._models import perplexity
from tests.files import samples
from tests.models import scripted, tiny
from tests.support import f64

TEXT = "Über the hills <|eot|> and far away,\nthe 日本 rivers run.\nThey do not stop"
SIZE = 21


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return samples.with_tokenizer(tmp_path_factory.mktemp("a model"), "granite")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a tëxt.txt").write_text(TEXT, "utf-8")
    return tmp_path / "a tëxt.txt"


@pytest.fixture
def score(run, folder, text, monkeypatch):
    monkeypatch.setattr(perplexity, "_STEP", 4)  # Both halves then take several, the last short.

    def score(*flags):
        flags = ["-m", folder, "-f", text, "-c", SIZE, "--json", *flags]
        status, out, err = run("perplexity", *map(str, flags))
        assert (status, err) == (0, "")
        return json.loads(out)

    return score


def test_perplexity_scores_the_second_half_of_each_chunk(score, folder):
    # Special tokens are not parsed, and each chunk starts with BOS.
    tokens = [scripted.BOS, *TEXT.replace("the", "\0").encode()]
    chunks = np.reshape([token or 261 for token in tokens][: 3 * SIZE], (3, SIZE))
    chunks[:, 0] = scripted.BOS
    logits = f64(jax.jit(lambda model: model(chunks)[0])(jaxops.load(folder)))
    losses = np.log(np.exp(logits).sum(-1, keepdims=True)) - logits
    scored = np.take_along_axis(losses[:, 10:-1], chunks[:, 11:, None], axis=-1)
    expected = np.exp(scored.mean())
    assert score() == {
        "perplexity": pytest.approx(expected, rel=1e-3),
        "standard_error": pytest.approx(expected * scored.std(ddof=1) / 30**0.5, rel=1e-3),
        "tokens": 30,
        "chunks": 3,
    }
    assert score("--chunks", 1)["perplexity"] == pytest.approx(np.exp(scored[0].mean()), rel=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_as_windows_saves_it_scores_the_same(score, text, encoding):
    expected = score()
    text.write_text(TEXT + "\n", encoding, newline="\r\n")
    assert score() == expected


def test_a_piped_text_scores_the_same(score, run, folder, pipe_in):
    pipe_in(TEXT.encode())
    _, out, _ = run("perplexity", "-m", str(folder), "-f", "-", "--ctx_size", str(SIZE), "--json")
    assert json.loads(out) == score()


def test_the_cache_type_is_used(score):
    usual, int8 = score()["perplexity"], score("-ctk", "q8_0", "-ctv", "q8_0")["perplexity"]
    assert usual != int8 == pytest.approx(usual, rel=0.05)


def test_quantize_sums_up_sizes_and_fallbacks(run, tmp_path):
    path = tmp_path / "out [1].gguf"
    status, out, err = run("quantize", str(tiny.write(tmp_path, "llama")), str(path), "Q4_K_M")
    assert (status, err) == (0, "")
    stored = samples.gguf.GGUFReader(path).tensors
    bits = 8 * sum(x.n_bytes for x in stored) / sum(x.n_elements for x in stored)
    assert out.startswith(f"{path}: ") and f"{bits:.2f} bits per weight" in out
    assert "12 of 16 matrices fell back from Q4_K to Q5_0: their rows of 32 do not divide" in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("perplexity -m MODEL -f TEXT", "the text has 74 tokens, and a context size of 512 needs"),
        ("perplexity -m MODEL -f TEXT -c 2", "context size must be at least 3"),
        ("perplexity -m MODEL -f TEXT --chunks 0", "--chunks must be at least 1"),
        ("perplexity -m MODEL -f absent.txt", "No such file or directory: 'absent.txt'"),
        ("perplexity -m MODEL -f MODEL/model.safetensors", "is not UTF-8 text"),
        ("perplexity -m MODEL -f TEXT -ctk q8_0", "-ctk and -ctv must be the same"),
        ("perplexity -m TEXT -f TEXT", "is not a GGUF file"),
        ("quantize MODEL MODEL/out.gguf iq2_xs", "must be one of f32, f16"),
        ("quantize MODEL MODEL/absent/out.gguf q8_0", "absent does not exist"),
        ("quantize MODEL MODEL q8_0", "is not a regular file"),
    ],
)
def test_a_mistake_gets_one_line(run, folder, text, command, message):
    words = [x.replace("MODEL", str(folder)).replace("TEXT", str(text)) for x in command.split()]
    status, out, err = run(*words)
    assert (status, out) == (1, "")
    assert message in err and err.count("\n") == 1


ENDINGS = {
    "killed": (
        "cli.progress.bar = lambda _: contextlib.nullcontext(lambda _: signal.raise_signal(15))",
        128 + signal.SIGTERM,
        "",
    ),
    "Ctrl-C where no exception gets out": (
        "Dying = type('Dying', (), {'__del__': lambda _: signal.raise_signal(2)});"
        "cli.progress.bar = lambda _: contextlib.nullcontext(lambda _: Dying())",
        128 + signal.SIGINT,
        "",
    ),
    "disk full": (
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))",
        1,
        "jaxops: error: [Errno 27] File too large\n",
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_write_that_is_cut_off_leaves_only_the_earlier_file(launch, folder, tmp_path, ending):
    setup, status, message = ENDINGS[ending]
    program = f"import contextlib, resource, signal, jaxops._cli as cli; {setup}; exit(cli.main())"
    path = tmp_path / "out.gguf"
    path.write_bytes(b"earlier")
    process = launch("-c", program, "quantize", folder, path, "f32")
    assert (process.stderr.read().decode(), process.wait()) == (message, status)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]
