import dataclasses
import itertools
import json
import re

import jax
import numpy as np
import pytest

import jaxops
from jaxops._core import compiling
from jaxops._engine.programs import Kind
from jaxops._engine.runner import Runner
from jaxops._engine.speculation import ModelDrafter, ngram, pacer
from tests.files import samples
from tests.generation.support import EXACT, PROMPT, log_softmax, next_logits, perturbed
from tests.models import scripted, tiny
from tests.models.scripted import REPLY
from tests.support import needs_cpu_kernels

LONG = EXACT | {"max_new_tokens": 40}
BATCH = [PROMPT, [5, 9], [4, 7] * 6]
EXECUTE = Runner._execute


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def total(completions, count):
    return sum(completion.stats[count] for completion in completions)


@pytest.mark.parametrize("name", ["llama", "hybrid"])
@pytest.mark.parametrize("temperature", [0.0, 0.3])
@pytest.mark.parametrize("kind", ["model", "ngram"])
def test_rejected_drafts_leave_no_trace_in_a_batch(load, name, kind, temperature):
    model = load(name)
    # Rows reach the context size at different times, some in the middle of a draft.
    settings = LONG | {"temperature": temperature, "context_size": 45}
    draft = perturbed(model, 0.15) if kind == "model" else "ngram"
    drafted = jaxops.generate(model, BATCH, draft=draft, draft_tokens=3, **settings)
    assert tokens_of(drafted) == tokens_of(jaxops.generate(model, BATCH, **settings))
    assert 0 < total(drafted, "accepted") < total(drafted, "drafted")


@needs_cpu_kernels
@pytest.mark.parametrize(("name", "quantize"), [("hybrid-experts", None), ("llama", "q4_0")])
def test_a_checked_token_has_the_bits_of_a_plain_step(tmp_path, monkeypatch, name, quantize):
    model = jaxops.load(samples.wide(tmp_path, name), quantize=quantize)
    settings = {"max_new_tokens": 40, "ignore_eos": True, "logprobs": 20, "temperature": 3}
    plain = jaxops.generate(model, PROMPT, **settings)

    def propose(self, requests, most, aim):
        return [plain.tokens[len(requests[0].draws) :][: most[0]]]

    monkeypatch.setattr(ModelDrafter, "propose", propose)
    drafted = jaxops.generate(model, PROMPT, draft=model, draft_tokens=20, **settings)
    assert (drafted.tokens, drafted.top_logprobs) == (plain.tokens, plain.top_logprobs)
    assert drafted.stats["accepted"] == drafted.stats["drafted"] > 30


def with_seconds(monkeypatch, seconds_of):
    """Has each step take `seconds_of(model, kind, the most tokens that a row drew)`."""

    def timed(self, model, kind, *inputs):
        draws, scores, _ = EXECUTE(self, model, kind, *inputs)
        return draws, scores, seconds_of(model, kind, draws.counts.max())

    monkeypatch.setattr(Runner, "_execute", timed)


def test_without_the_kernels_the_clock_chooses_nothing(model, monkeypatch):
    def generate(ticks):
        with_seconds(monkeypatch, lambda *_: next(ticks))
        return jaxops.generate(model, [4, 7] * 6, draft="ngram", **LONG)

    with jaxops.options(implementation="xla"):
        steady, slowing = (
            generate(itertools.repeat(1e-4)),
            generate(1.1**n for n in itertools.count()),
        )
    assert steady.stats["drafted"] == slowing.stats["drafted"] > 0
    assert steady.tokens == jaxops.generate(model, [4, 7] * 6, **LONG).tokens


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_draft_model_rolls_back_to_what_it_would_have_read(load, monkeypatch, name):
    """Every draft is then what the draft model itself would write next."""
    model, rounds = load(name), []
    draft, run = perturbed(model, 0.3), Runner.run

    def record(self, model, kind, turns):
        if kind is Kind.VERIFY and turns[0].job.prompts == [PROMPT]:
            [piece] = turns[0].pieces
            rounds.append((piece.sequence.tokens.tolist(), piece.ids[1:].tolist()))
        return run(self, model, kind, turns)

    monkeypatch.setattr(Runner, "run", record)
    settings = EXACT | {"max_new_tokens": 30, "temperature": 0.0}
    first, *_ = jaxops.generate(model, BATCH, draft=draft, draft_tokens=3, **settings)
    assert 0 < first.stats["accepted"] < first.stats["drafted"] == sum(len(x) for _, x in rounds)
    for before, drafted in rounds:
        for place, token in enumerate(drafted):
            logits = next_logits(draft, before + drafted[:place])
            logits[2] = -np.inf
            assert token == logits.argmax()


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_draft_ends_once_its_doubts_add_up(load, monkeypatch, name):
    model, rounds = load(name), []
    draft, propose = perturbed(model, 0.3), ModelDrafter.propose

    def record(self, requests, most, aim):
        before, limit = requests[0].sequences[0].tokens.tolist(), 2.5 * self._doubt.value
        [drafted] = propose(self, requests, most, 3)
        rounds.append((before, drafted, limit, most[0]))
        return [drafted]

    monkeypatch.setattr(ModelDrafter, "propose", record)
    monkeypatch.setattr(pacer.Pacer, "length", lambda *_: 3)
    settings = EXACT | {"max_new_tokens": 30, "temperature": 0.0}
    completion = jaxops.generate(model, PROMPT, draft=draft, **settings)
    assert completion.tokens == jaxops.generate(model, PROMPT, **settings).tokens
    assert len({len(drafted) for _, drafted, _, most in rounds if len(drafted) < most}) > 1
    for before, drafted, limit, most in rounds:
        logits = (next_logits(draft, before + drafted[:n]) for n in range(len(drafted)))
        doubts = [1 - np.exp(log_softmax(x)[t]) for x, t in zip(logits, drafted, strict=True)]
        assert sum(doubts[:-1]) <= limit
        assert sum(doubts) > limit or len(drafted) == most


@pytest.mark.parametrize(
    "steering",
    [
        {"repetition_penalty": 1.3, "negative_prompt": [7, 3], "guidance_scale": 1.5},
        {"mirostat": 2, "tau": 1.5, "eta": 0.5},
    ],
)
def test_drafts_combine_with_every_setting(model, steering):
    settings = LONG | steering | {"temperature": 0.7, "top_p": 0.9, "seed": 3}
    expected = jaxops.generate(model, PROMPT, **settings).tokens
    for draft, all_accepted in (perturbed(model, 0.15), False), (model, True):
        completion = jaxops.generate(model, PROMPT, draft=draft, draft_tokens=3, **settings)
        assert completion.tokens == expected
        assert completion.stats["accepted"] > 0
        assert (completion.stats["accepted"] == completion.stats["drafted"]) == all_accepted


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [
        ({}, REPLY, "stop"),
        ({"stop": "x}"}, "[b]é{", "stop"),
        ({"max_new_tokens": 3}, "[b]", "length"),
    ],
)
def test_nothing_after_the_end_is_emitted(scripted_model, settings, text, reason):
    # The prompt holds the reply, its end token, and more that the model would accept: it repeats.
    prompt = f":{REPLY}" + "<|eot|>" * 9 + ":"
    pieces = jaxops.stream(scripted_model, prompt, draft="ngram", draft_tokens=7, **settings)
    assert "".join(pieces) == text
    assert pieces.completion.finish_reason == reason and pieces.completion.stats["accepted"] > 0
    assert pieces.completion.tokens == [*REPLY.encode()][: len(pieces.completion.tokens)]
    assert settings or pieces.completion.stats["decode_tokens"] == len(REPLY.encode())


def test_a_draft_may_pad_its_vocabulary_differently(scripted_model):
    def cut(table):
        return table[: scripted.VOCAB - 20]

    config = dataclasses.replace(scripted_model.config, vocab_size=scripted.VOCAB - 20)
    tables = {name: cut(getattr(scripted_model.weights, name)) for name in ("embedding", "head")}
    draft = dataclasses.replace(tiny.with_weights(scripted_model, **tables), config=config)
    completion = jaxops.generate(scripted_model, ":" * 31, draft=draft, draft_tokens=7)
    assert completion.text == REPLY
    assert completion.stats["accepted"] == completion.stats["drafted"] > 0


def test_another_vocabulary_is_refused_with_the_reason(model, scripted_model):
    with pytest.raises(
        ValueError, match=f"draft's vocabulary has {tiny.VOCAB} tokens, and the mod"
    ):
        jaxops.generate(scripted_model, "a", draft=model)
    definition = json.loads(scripted_model.tokenizer.definition)
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    swapped = dataclasses.replace(scripted_model.tokenizer, definition=json.dumps(definition))
    with pytest.raises(ValueError, match="its token 97 is 'b', and the model's is 'a'"):
        draft = dataclasses.replace(scripted_model, tokenizer=swapped)
        jaxops.generate(scripted_model, "a", draft=draft)


@pytest.mark.parametrize(
    ("tokens", "draft", "matched"),
    [
        ([1], [], 0),
        ([1, 2, 3], [], 0),
        ([1, 2, 7, 8, 9, 2, 5, 1, 2], [7, 8, 9, 2], 2),  # The longest, though not the latest.
        ([2, 7, 2, 8, 9, 4, 2], [8, 9, 4, 2], 1),
        ([9, 1, 2, 1], [2, 1, 2, 1], 1),
        ([5] * 40, [5] * 4, 16),
    ],
)
def test_ngram_drafts_follow_the_latest_of_the_longest_matches(tokens, draft, matched):
    assert ngram.continuation(np.array(tokens), 4) == (draft, matched)


@needs_cpu_kernels
@pytest.mark.parametrize(
    ("agrees", "draft_cost", "least_speed", "most_drafted"),
    [(True, 0.1, 4.0, 300), (False, 0.3, 0.93, 30), (True, 1.5, 0.95, 15)],
)
def test_the_draft_length_follows_acceptance_and_cost(
    model, load, monkeypatch, agrees, draft_cost, least_speed, most_drafted
):
    """On a clock that counts passes of the target, in place of the real one."""
    draft, clock = perturbed(model, 0 if agrees else 3.0), []

    def seconds_of(running, kind, steps):
        cost = draft_cost if running is draft else 1
        clock.append(cost * (steps if kind is Kind.DECODE else 1.1))
        return clock[-1]

    with_seconds(monkeypatch, seconds_of)
    settings = EXACT | {"max_new_tokens": 300, "temperature": 0.2}
    completion = jaxops.generate(model, PROMPT, draft=draft, **settings)
    assert completion.stats["decode_seconds"] == pytest.approx(sum(clock[1:]))
    stats = completion.stats
    assert stats["decode_tokens"] / stats["decode_seconds"] > least_speed
    assert 0 < stats["drafted"] <= most_drafted
    assert completion.tokens == jaxops.generate(model, PROMPT, **settings).tokens


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU kernels have threads")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"threads": 3}, (3, 3, 3, 3)),
        ({"threads": 3, "threads_batch": 5}, (3, 5, 3, 3)),
        ({"threads": 3, "threads_draft": 5}, (3, 3, 5, 5)),
        ({"threads": 3, "threads_batch_draft": 5}, (3, 3, 3, 5)),
        ({"threads_batch": -1, "threads_draft": 3}, (5, 0, 3, 3)),  # 0: every available CPU.
    ],
)
def test_each_phase_runs_on_its_own_threads(model, load, monkeypatch, settings, expected):
    used, compiled = {}, compiling.compiled

    def record(program, model, *inputs, **static):
        executable = compiled(program, model, *inputs, **static)
        if "kind" in static:
            phase = model.config.model_type, static["kind"] is Kind.DECODE
            counts = re.findall(r"threads = (\d+)", executable.as_text())
            used.setdefault(phase, set()).update(map(int, counts))
        return executable

    monkeypatch.setattr(compiling, "compiled", record)
    with jaxops.options(threads=5):
        for count in 2, 4:  # The second token is decoded if it is the last, and else verified.
            settings = settings | {
                "draft": load("mistral"),
                "draft_tokens": 2,
                "max_new_tokens": count,
            }
            completion = jaxops.generate(model, PROMPT, **EXACT | settings)
    assert completion.stats["drafted"]
    phases = [(name, is_step) for name in ("llama", "mistral") for is_step in (True, False)]
    assert [used[phase] for phase in phases] == [{threads} for threads in expected]
