import contextlib
import sys

import numpy as np
import pytest
import tokenizers

import jaxops
from jaxops._text.streaming import Detokenizer, StopFilter
from jaxops._text.tokenizer import Tokenizer
from tests.generation.support import streamed
from tests.models import scripted
from tests.models.scripted import END_OF_TURN, HEADER, REPLY


@pytest.fixture
def model(scripted_model):
    return scripted_model


def test_any_of_several_end_tokens_stops_and_is_left_out(model):
    completion = jaxops.generate(model, "say:")
    assert (completion.text, completion.finish_reason) == (REPLY, "stop")
    assert completion.tokens == [*REPLY.encode()]
    assert completion.stats["decode_tokens"] == len(completion.tokens)
    assert completion.stats["prompt_seconds"] > 0 and completion.stats["decode_seconds"] > 0


def test_ignore_eos_writes_on(model):
    completion = jaxops.generate(model, "say:", ignore_eos=True, max_new_tokens=40)
    assert len(completion.tokens) == 40 and scripted.END_OF_TURN not in completion.tokens


def test_rows_of_a_batch_end_on_their_own(model):
    completions = jaxops.generate(model, ["a:", "<s>", "zz", "!"], max_new_tokens=30, stop="{")
    assert [(completion.text, completion.finish_reason) for completion in completions] == [
        ("[b]é", "stop"),
        (".!", "stop"),
        ("z" * 30, "length"),
        ("", "stop"),
    ]


def test_chat_takes_text_or_messages(model):
    messages = [{"role": "user", "content": "hi"}]
    for prompt in ["hi", messages]:
        completion = jaxops.generate(model, prompt, chat=True)
        assert completion.text == REPLY
        assert completion.stats["prompt_tokens"] == len(model.tokenizer.encode_chat(messages))
    with pytest.raises(ValueError, match="needs chat=True"):
        jaxops.generate(model, messages)
    with pytest.raises(ValueError, match="a 'role' and a 'content'"):
        jaxops.generate(model, [{"role": "user"}], chat=True)


def test_a_stream_yields_whole_characters(model):
    pieces = jaxops.stream(model, "say:")
    assert list(pieces) == list(REPLY)
    assert pieces.completion.text == REPLY


def test_a_stream_checks_its_request_at_once(model):
    with pytest.raises(ValueError, match="context size"):
        jaxops.stream(model, "say:", context_size=2)
    with pytest.raises(ValueError, match="far more tokens than the context size of 2048"):
        jaxops.stream(model, "say:" * 20_000_000, chat=True)
    with pytest.raises(ValueError, match="stream takes one prompt, got a list of 2"):
        jaxops.stream(model, ["a", "b"])


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [
        ({"stop": ["} 日", "😀"]}, "[b]é{x", "stop"),
        ({"stop": ["x}?", ".!?"]}, REPLY, "stop"),
        ({"stop": "]é", "max_new_tokens": 3}, "[b]", "length"),
        ({"max_new_tokens": 4}, "[b]\N{REPLACEMENT CHARACTER}", "length"),
        ({"stop": "<|header|>", "logit_bias": {scripted.HEADER: 99}}, "", "stop"),
    ],
)
def test_text_ends_before_a_stop_string_and_loses_nothing_else(model, settings, text, reason):
    pieces = jaxops.stream(model, "say:", **settings)
    assert "".join(pieces) == text
    assert (pieces.completion.text, pieces.completion.finish_reason) == (text, reason)


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|header|>us", "ab", 5),
        ("b<|header|>", "a", 3),
        ("b<|header|>u", "a", 4),
        ("r<|eot|>", "abuse", 7),
        ("<|header|>x", "abuser", 7),
        (["b<|header|>user", "s"], "abu", 5),
        ("bu", "a", 4),  # The text holds it.
        ("header", "abuser", 7),  # The text does not.
    ],
)
def test_a_stop_string_may_hold_special_tokens(model, stop, text, count):
    reply = [*b"ab", HEADER, *b"user", END_OF_TURN]
    pieces = streamed(model, "x", reply, stop=stop)
    assert "".join(pieces) == text
    assert (pieces.completion.tokens, pieces.completion.finish_reason) == (reply[:count], "stop")


def calls_made(action):
    """Counts calls, and weighs those that take lists by their lengths."""
    work = 0

    def count(frame, event, _):
        nonlocal work
        if event == "call" and "jaxops" in frame.f_globals.get("__name__", ""):
            work += 1 + sum(len(x) for x in frame.f_locals.values() if isinstance(x, list))

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("token", [0x80, 0xE6, HEADER, scripted.VOCAB - 1, ord("a")])
def test_the_work_of_streaming_is_linear(model, token):
    settings = {"logit_bias": {token: 1e3}, "stop": ["a" * 999 + "b", "<|header|>" * 999 + "b"]}

    def work(count):
        pieces = jaxops.stream(model, "x", max_new_tokens=count, **settings)
        return calls_made(lambda: list(pieces))

    work(2)  # It compiles.
    assert work(400) < 12 * work(50)


def test_a_stream_that_is_interrupted_anywhere_raises_or_is_whole(model):
    class Interruption(BaseException):
        pass

    def read(pieces, stopping_at):
        """Raises at one place in jaxops's code, and returns the places that it passed."""
        places, text = {}, ""

        def trace(frame, event, _):
            is_ours = frame.f_globals.get("__name__", "").startswith("jaxops.")
            if not is_ours or frame.f_code.co_name == "_drop":  # A finalizer cannot raise.
                return None
            place = frame.f_code, frame.f_lineno
            if event == "line":
                if place == stopping_at:
                    raise Interruption
                places[place] = None
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            with contextlib.suppress(Interruption):
                for piece in pieces:
                    text += piece
        finally:
            sys.settrace(tracer)
        return places, text

    def stream():
        return jaxops.stream(model, "say:", max_new_tokens=5, stop="]x")

    assert "".join(stream()) == "[b]é"
    places, _ = read(stream(), None)
    refusals = 0
    for place in places:
        pieces = stream()
        _, text = read(pieces, place)
        try:
            assert text + "".join(pieces) == pieces.completion.text == "[b]é"
        except RuntimeError as error:
            refusals += "was interrupted" in str(error)
    assert refusals > 100


def test_the_stop_filter_equals_a_search_of_the_whole_text():
    rng = np.random.default_rng(0)
    for _ in range(300):
        text, stop = ("".join(rng.choice(list("ab"), size)) for size in (14, 4))
        stops, passed = StopFilter([stop]), ""
        for start, end in zip(
            cuts := [0, *sorted(rng.integers(14, size=5))], [*cuts[1:], 14], strict=True
        ):
            passed += "" if stops.stopped else stops.add(text[start:end])
        assert passed + stops.held == text.split(stop)[0]


def test_random_bytes_stream_to_what_they_decode_to(model):
    rng = np.random.default_rng(0)
    alphabet = [*"aé日😀".encode(), scripted.HEADER, scripted.VOCAB - 1]
    for _ in range(100):
        tokens = rng.choice(alphabet, 20).tolist()
        detokenizer = Detokenizer(model.tokenizer, [])
        text = "".join(map(detokenizer.add, tokens)) + detokenizer.rest()
        assert text == model.tokenizer.decode(tokens)


def test_sentencepiece_keeps_the_space_before_each_word():
    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁in": 0, "▁Paris": 1}, "▁in"))
    pieces.decoder = tokenizers.decoders.Metaspace()
    detokenizer = Detokenizer(Tokenizer(pieces.to_str()), context=[0])
    assert [detokenizer.add(1), detokenizer.add(0)] == [" Paris", " in"]
