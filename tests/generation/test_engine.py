"""One engine, with many requests."""

import collections
import dataclasses
import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import compiling
from jaxops._engine.runner import Runner
from tests.generation.support import PROMPT, log_softmax, perturbed, with_letters
from tests.models import tiny
from tests.support import assert_same_bits, needs_cpu_kernels

SETTINGS = {"ignore_eos": True, "max_new_tokens": 12, "logprobs": 0}
TEXT = np.random.default_rng(0).integers(tiny.VOCAB, size=700).tolist()


def bits(completion):
    return completion.tokens, completion.logprobs


def pages_in_use(engine):
    [lane] = engine._batcher.target._lanes
    return sum(len(pool.users) for pool in (*lane.cache.pools.values(), lane.cache.slots))


@pytest.fixture
def steps(monkeypatch):
    """The kind of each step, and the lengths of its pieces."""
    seen, run = [], Runner.run

    def record(self, model, kind, turns):
        seen.append((kind.name, [len(piece.ids) for turn in turns for piece in turn.pieces]))
        return run(self, model, kind, turns)

    monkeypatch.setattr(Runner, "run", record)
    return seen


@needs_cpu_kernels
@pytest.mark.parametrize(("name", "dtype"), [("hybrid", "f16"), ("mistral", "q8_0")])
def test_a_reply_has_the_same_bits_whatever_happens_around_it(load, steps, name, dtype):
    model = load(name)
    prompts = [TEXT[:100], TEXT[:1], TEXT[:273], TEXT[5:22], TEXT[:520], TEXT[9:25], TEXT[:48]]
    each = [{"seed": seed, "temperature": seed % 2} for seed in range(len(prompts))]
    each[0] |= {"guidance_scale": 2, "negative_prompt": TEXT[:70], "repetition_penalty": 1.2}
    each[1] |= {"max_new_tokens": 500, "mirostat": 2}
    each[3] |= {"max_new_tokens": 500}

    def engine(**settings):
        return jaxops.Engine(
            model, max_sequences=4, cache_tokens=640, cache_dtype=dtype, **settings
        )

    pairs = zip(prompts, each, strict=True)
    alone = [bits(engine().generate(prompt, **SETTINGS | own)) for prompt, own in pairs]
    for shared in engine(), engine(draft="ngram", draft_tokens=3):
        for order in [0, 2, 5, 4, 6], [6, 4, 0, 1, 3, 2]:
            given, overrides = [prompts[i] for i in order], [each[i] for i in order]
            together = shared.generate(given, overrides=overrides, **SETTINGS)
            assert list(map(bits, together)) == [alone[i] for i in order]
            assert any(completion.stats["cached_tokens"] for completion in together)
        assert not pages_in_use(shared)
    # Prompts were read beside decoding, a reply lost its pages and was read again, and drafts ran.
    assert any(kind == "READ" and 1 in pieces and max(pieces) > 16 for kind, pieces in steps)
    assert steps.count(("READ", [8])) + steps.count(("READ", [8, 1])) > 20
    assert "VERIFY" in dict(steps)


@pytest.mark.parametrize("name", ["hybrid", "mistral"])
def test_prefixes_are_reused_across_calls(load, name):
    def run(engine, prompt):
        return engine.generate(prompt, **SETTINGS | {"max_new_tokens": 40})

    def engine():
        return jaxops.Engine(load(name), max_sequences=1, cache_dtype="f32")

    shared = engine()
    reply = run(shared, TEXT[:210]).tokens
    others = [(TEXT[:200] + [1] * 20, 192), (TEXT[:210] + reply + [1] * 9, 224), (TEXT[1:211], 0)]
    for prompt, cached in others:
        again, afresh = run(shared, prompt), run(engine(), prompt)
        assert (again.stats["cached_tokens"], again.stats["prompt_tokens"]) == (cached, len(prompt))
        assert again.tokens == afresh.tokens
        assert again.logprobs == pytest.approx(afresh.logprobs, abs=1e-4)


def test_few_programs_serve_every_mix_and_no_setting_compiles(model, monkeypatch):
    compiled, compile = [], compiling.compiled

    def record(*inputs, **static):
        compiled.append(static)
        return compile(*inputs, **static)

    monkeypatch.setattr(compiling, "compiled", record)
    engine = jaxops.Engine(model, cache_dtype="f32")
    for count, length in (1, 2), (3, 20), (9, 70), (40, 9):
        engine.generate([TEXT[i : i + length + i] for i in range(count)], **SETTINGS)
    assert len(compiled) == 8  # The cache, three sizes for prompts and four for decoding.
    exotic = {"mirostat": 1, "temperature": 1, "temperature_last": True, "guidance_scale": 2}
    exotic |= {"presence_penalty": 1, "logit_bias": {3: 1}, "logprobs": 20, "n": 2, "top_k": 4}
    engine.generate([TEXT[:300], [1]], **SETTINGS | exotic)
    engine.model = perturbed(model, 0.1)
    engine.generate(PROMPT, **SETTINGS)
    assert len(compiled) == 8


@pytest.fixture
def lettered(model):
    return with_letters(model)


@pytest.fixture
def small(lettered):
    return jaxops.Engine(lettered, max_sequences=2, cache_tokens=256, cache_dtype="f32")


def test_a_request_waits_for_room_and_one_that_never_fits_is_refused(small, steps):
    small.generate([TEXT[:150], TEXT[1:151]], **SETTINGS)
    assert {len(pieces) for _, pieces in steps} == {1}
    assert len(small.generate(TEXT[:244], **SETTINGS).tokens) == 12
    steps.clear()
    for prompts, more in ([PROMPT, TEXT[:245]], {}), ([TEXT[:235]], {"guidance_scale": 2}):
        with pytest.raises(ValueError, match="can never fit in cache_tokens of 256"):
            small.generate(prompts, **SETTINGS, **more)
    with pytest.raises(ValueError, match="can never fit"):
        small.score(TEXT[:257])
    with pytest.raises(ValueError, match="guidance takes two sequences, and max_sequences is 1"):
        jaxops.Engine(small.model, max_sequences=1).stream(PROMPT, guidance_scale=2)
    with pytest.raises(TypeError, match="draft is a setting of the engine"):
        small.generate(PROMPT, draft="ngram")
    assert not steps and not small._batcher.inbox


@pytest.mark.parametrize("how", ["close", "drop", "drop unread"])
def test_cancelling_frees_the_pages(small, how):
    pieces = small.stream(PROMPT, **SETTINGS | {"max_new_tokens": 240})
    [request] = pieces._deltas._requests
    if how != "drop unread":
        next(pieces)
        assert pages_in_use(small)
    pieces.close() if how == "close" else (pieces := None)
    assert small.load() == {"running": 0, "waiting": 0, "pages": 8, "pages_in_use": 0}
    small.generate(TEXT[:200], **SETTINGS)
    assert len(request.draws) == (how != "drop unread") and not pages_in_use(small)


def test_streams_that_take_turns_share_their_steps(small, steps):
    prompts, settings = [PROMPT, [4, 7]], SETTINGS | {"max_new_tokens": 30, "temperature": 1}
    expected = [small.generate(prompt, **settings).text for prompt in prompts]
    steps.clear()
    first, second = (small.stream(prompt, **settings) for prompt in prompts)
    assert list(map("".join, zip(*zip(first, second, strict=True), strict=True))) == expected
    assert {len(pieces) for _, pieces in steps} == {2}


def test_one_requests_failure_harms_no_other(small):
    weights = small.model.weights
    small.model = tiny.with_weights(small.model, embedding=weights.embedding.at[47].set(jnp.nan))
    settings = SETTINGS | {"logit_bias": {47: -np.inf}}
    expected = small.generate([1, 3], **settings).text
    good = small.stream([1, 3], **settings)
    with pytest.raises(ValueError, match="logits are NaN"):
        small.generate([[1, 47] * 20, [1, 3]], **settings)
    with pytest.raises(ValueError, match="logits are NaN"):
        small.score([1, 47, 3])
    assert "".join(good) == small.generate([1, 3], **settings).text == expected
    assert not pages_in_use(small)


def test_an_interruption_anywhere_in_a_step_harms_no_other(small):
    class Interruption(BaseException):
        pass

    def run(stopping_at):
        """Interrupts one call, beside which a stream is open. Gives the places that it passed."""
        other, passed = small.stream(TEXT[:40], **settings), collections.Counter()

        def trace(frame, event, _):
            module = frame.f_globals.get("__name__", "")
            if not module.startswith(
                ("jaxops._engine.batcher", "jaxops._engine.r", "jaxops._engine.sch")
            ):
                return None
            if event == "line":
                passed[place := (frame.f_code, frame.f_lineno)] += 1
                if (place, passed[place]) == stopping_at:
                    raise Interruption
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            small.generate(PROMPT, **SETTINGS | {"max_new_tokens": 3})
        except Interruption:
            interruptions.append(stopping_at)
        finally:
            sys.settrace(tracer)
        assert "".join(other) == expected
        return passed

    settings, interruptions = SETTINGS | {"max_new_tokens": 6, "temperature": 1}, []
    expected = small.generate(TEXT[:40], **settings).text
    run(None)  # It compiles.
    for place, count in run(None).items():
        run((place, min(count, 3)))
    assert len(interruptions) > 200 and not pages_in_use(small)


def test_new_weights_drop_the_prefixes_and_leave_earlier_requests_alone(small, lettered, load):
    def text(model):
        settings = {"max_sequences": 2, "cache_tokens": 256, "cache_dtype": "f32"}
        return jaxops.generate(model, TEXT[:100], **SETTINGS, **settings).text

    new = perturbed(lettered, 0.5)
    begun, unread = (small.stream(TEXT[:100], **SETTINGS) for _ in range(2))
    first = next(begun)
    small.model = new
    after = small.generate(TEXT[:100], **SETTINGS)
    assert (after.text, after.stats["cached_tokens"]) == (text(new), 0)
    assert first + "".join(begun) == "".join(unread) == text(lettered) != after.text
    other_end = dataclasses.replace(new, config=dataclasses.replace(new.config, end_tokens=(5,)))
    for unlike in load("mistral"), jax.tree.map(jnp.float16, new), other_end:
        with pytest.raises(ValueError, match="the architecture, the formats and the mesh"):
            small.model = unlike


def test_swaps_keep_no_old_weights_and_donated_ones_fail_only_their_own(small, lettered):
    small.model = perturbed(lettered, 0.1)
    first, old = weakref.ref(small.model), small.stream(PROMPT, **SETTINGS)
    next(old)
    small.model.weights.embedding.delete()
    small.model = lettered
    assert len(small.generate(PROMPT, **SETTINGS).tokens) == 12
    with pytest.raises(ValueError, match="were donated or deleted"):
        list(old)
    del old
    gc.collect()
    assert first() is None


def test_a_stream_that_is_stopped_while_it_waits_ends_at_once(small, steps):
    *others, last = (small.stream(PROMPT, **SETTINGS) for _ in range(3))
    last.stop()
    assert (list(last), last.completion.finish_reason, steps) == ([], "stop", [])
    assert small.load()["running"] + small.load()["waiting"] == len(others)


@needs_cpu_kernels
def test_a_guided_prompt_leaves_no_page_with_other_bits(small):
    expected = small.generate(TEXT[:100], **SETTINGS)
    small.model = small.model
    small.generate(TEXT[:64], guidance_scale=2, **SETTINGS)
    after = small.generate(TEXT[:100], **SETTINGS)
    assert (bits(after), after.stats["cached_tokens"]) == (bits(expected), 32)


def test_jaxs_checks_for_nan_do_not_see_unused_pages(small):
    small.generate(PROMPT, **SETTINGS)
    target = small._batcher.target
    target._cache = jax.tree.map(lambda x: x * jnp.nan, target._cache)
    with jax.debug_nans(True), jax.debug_infs(True):
        assert len(small.generate([3, 4], **SETTINGS).tokens) == 12


@needs_cpu_kernels
@pytest.mark.parametrize("name", ["qwen3.5-experts", "gemma4", "lfm2"])
def test_each_kind_of_state_is_reused_and_rolled_back(tmp_path, steps, name):
    model = jaxops.load(tiny.write(tmp_path, name), quantize="q8_0")
    engine = jaxops.Engine(model, max_sequences=1, cache_dtype="f32", draft="ngram", draft_tokens=3)
    first, again = (engine.generate(TEXT[:100], **SETTINGS) for _ in range(2))
    assert bits(first) == bits(again) and again.stats["cached_tokens"] == 64
    assert first.stats["drafted"] > first.stats["accepted"]
    tokens = TEXT[:100] + first.tokens
    logits = model([tokens], model.init_cache(1, len(tokens), dtype=jnp.float32))[0][0, 99:-1]
    expected = [
        log_softmax(x)[token] for x, token in zip(np.asarray(logits), first.tokens, strict=True)
    ]
    assert first.logprobs == pytest.approx(expected, abs=0.05)


def test_longrope_takes_its_short_factors_only_if_no_sequence_can_be_long(load, tmp_path):
    def logprobs(model, **settings):
        return jaxops.generate(model, PROMPT, max_new_tokens=1, logprobs=0, **settings).logprobs

    def with_only(factors):
        rope = {"type": "longrope", "short_factor": factors, "long_factor": factors}
        return jaxops.load(tiny.write(tmp_path, "phi3", rope_scaling=rope))

    model, given = load("phi3"), tiny.CONFIGS["phi3"]["rope_scaling"]
    logits = with_only(given["short_factor"])([PROMPT], last_only=True)[0]
    assert_same_bits(model([PROMPT], last_only=True)[0], logits)
    short = pytest.approx([log_softmax(np.asarray(logits)[0, 0]).max()], abs=1e-3)
    assert logprobs(model, context_size=16) == short
    assert logprobs(model, context_size=16, overrides=[{"seed": 1}]) == short
    assert logprobs(model, context_size=17) != short
    unknown = jax.ShapeDtypeStruct((1, *jax.export.symbolic_shape("length")), jnp.int32)
    with pytest.raises(jax.errors.InconclusiveDimensionOperation, match="'length' <= '16'"):
        jax.eval_shape(model.__call__, unknown)
