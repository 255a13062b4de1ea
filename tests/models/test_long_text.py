"""The `tokenizers` library aborts the process if a text is too large, so it only gets windows."""

import random

import pytest

import jaxops
from jaxops._models import perplexity
from jaxops._text import long_text
from tests.files import vocabularies
from tests.files.vocabularies import AWKWARD, PROSE
from tests.models import scripted

HUGE = "word " * (3 << 20)


@pytest.mark.parametrize("kind", ["gpt-2", "llama-bpe", "sentencepiece"])
def test_windows_give_the_tokens_of_one_call(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(long_text, "WINDOW", 1024)
    monkeypatch.setattr(long_text, "_OVERLAP", 256)
    original, rng = vocabularies.tokenizer(kind), random.Random(0)
    tokenizer = jaxops.load(vocabularies.folder(tmp_path, original)).tokenizer
    runs = ["1234567", " ", "\n", "\n" + " " * 700, "l", "日", "🦙", "<think>", AWKWARD, PROSE[:99]]
    text = "".join((run * 2000)[: rng.randrange(900, 2000)] for run in rng.sample(runs * 3, 30))
    assert tokenizer.encode(text) == original.encode(text).ids


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jaxops.load(scripted.write(tmp_path_factory.mktemp("long")))


@pytest.fixture
def windows(monkeypatch):
    """The length of each text that the library is given."""
    lengths, spans = [], long_text.spans

    def recorded(encode, text):
        return spans(lambda window: lengths.append(len(window)) or encode(window), text)

    monkeypatch.setattr(long_text, "spans", recorded)
    return lengths


@pytest.mark.parametrize("count", [1, 500])
def test_huge_messages_are_refused_from_their_beginning(model, windows, count):
    messages = [{"role": "user", "content": HUGE[: len(HUGE) // count]}] * count
    with pytest.raises(ValueError, match="far more tokens than the context size"):
        jaxops.generate(model, [{"role": "system", "content": "x"}, *messages], chat=True)
    assert 0 < sum(windows) < 200_000


def test_perplexity_tokenises_only_the_chunks_that_it_scores(model, windows, quick_compiles):
    result = perplexity.measure(model, HUGE, context_size=16, max_chunks=1)
    assert 0 < sum(windows) < 200_000
    assert result == perplexity.measure(model, HUGE[:40], context_size=16, max_chunks=1)
