import collections
import gc
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import compiling
from jaxops._engine import batcher, runner, sizes
from tests.generation.support import EXACT, PROMPT
from tests.models import tiny


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_ragged_batch_in_chunks_is_greedy_for_one_pass(load, name):
    model = load(name)
    prompts = [np.random.default_rng(n).integers(tiny.VOCAB, size=n).tolist() for n in (37, 1, 16)]
    # The first row reaches the context size while the others go on.
    completions = jaxops.generate(model, prompts, context_size=42, **EXACT)
    assert [len(completion.tokens) for completion in completions] == [5, 12, 12]
    for prompt, completion in zip(prompts, completions, strict=True):
        whole = prompt + completion.tokens
        padded = [whole + [0] * (42 - len(whole))]
        logits = np.array(model(padded, model.init_cache(1, 42, dtype=jnp.float32))[0][0])
        logits[:, model.config.end_tokens] = -np.inf
        assert completion.tokens == logits.argmax(-1)[len(prompt) - 1 : len(whole) - 1].tolist()
        assert (completion.text, completion.finish_reason) == ("", "length")
        assert completion.stats["prompt_tokens"] == len(prompt)


@pytest.mark.parametrize("is_negative", [False, True])
def test_a_prompt_of_several_chunks_may_be_the_negative_one(model, is_negative):
    long = np.random.default_rng(0).integers(tiny.VOCAB, size=520).tolist()
    if is_negative:  # Scale 0 follows the negative prompt alone.
        completion = jaxops.generate(model, [1], negative_prompt=long, guidance_scale=0, **EXACT)
    else:
        completion = jaxops.generate(model, [long, [1]], **EXACT)[0]
    whole = long + completion.tokens
    logits = np.array(model([whole], model.init_cache(1, 532, dtype=jnp.float32))[0][0])
    logits[:, model.config.end_tokens] = -np.inf
    assert completion.tokens == logits.argmax(-1)[519:531].tolist()


def test_draws_follow_the_seed_and_not_the_bursts(model, monkeypatch):
    def draw(seed):
        return jaxops.generate(model, PROMPT, temperature=2.0, seed=seed, **EXACT).tokens

    first = draw(1)
    monkeypatch.setattr(batcher, "_LONG_BURST_SECONDS", 0)
    assert draw(1) == first
    assert draw(1 + 2**32) != first


def test_rows_and_steps_draw_independently_from_the_models_distribution(model):
    rows = 256
    completions = jaxops.generate(
        model, [PROMPT] * rows, temperature=1.0, top_k=2, **(EXACT | {"max_new_tokens": 1})
    )
    logits = tiny.logits("llama")[len(PROMPT) - 1]
    second, best = np.argsort(logits)[-2:]
    drawn = [completion.tokens[0] for completion in completions]
    assert set(drawn) == {best, second}
    chance = 1 / (1 + np.exp(logits[second] - logits[best]))
    assert abs(drawn.count(best) / rows - chance) < 4 * np.sqrt(chance * (1 - chance) / rows)
    assert len(set(jaxops.generate(model, PROMPT, temperature=1e6, **EXACT).tokens)) > 6


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}])
def test_each_filter_is_applied_and_compiles_nothing(model, narrow, caplog):
    greedy = jaxops.generate(model, PROMPT, **EXACT).tokens
    with jax.log_compiles():
        assert jaxops.generate(model, PROMPT, temperature=5.0, **narrow, **EXACT).tokens == greedy
    assert "XLA compilation" not in caplog.text


def test_a_program_compiles_once_and_off_the_clock(model, caplog, monkeypatch):
    ticks = itertools.count()

    def clock():
        return 1000 * caplog.text.count("XLA compilation") + next(ticks) / 1000

    monkeypatch.setattr(runner, "time", types.SimpleNamespace(perf_counter=clock))
    with jax.log_compiles():  # No other test has this cache, so the programs are new.
        stats = jaxops.generate(model, PROMPT, cache_tokens=77, **EXACT).stats
    assert 0 < stats["prompt_seconds"] + stats["decode_seconds"] < 1
    assert caplog.text.count("XLA compilation of jit(step)") == 2


def test_calls_share_programs_only_under_the_same_options(model, monkeypatch):
    compiled, compile = [], compiling.compiled

    def record(*inputs, **static):
        compiled.append(compile(*inputs, **static))
        return compiled[-1]

    monkeypatch.setattr(compiling, "compiled", record)
    for threads, length in (1, 9), (1, 3), (2, 9):
        jaxops.generate(model, PROMPT[:length], max_new_tokens=1, threads=threads)
    first, again, other = compiled[1::2]  # Each makes a cache, and reads the prompt.
    assert first is again and first is not other


def test_compiled_programs_do_not_pile_up(model, monkeypatch):
    def alive_after(pages):
        jaxops.generate(model, PROMPT, max_new_tokens=1, cache_tokens=32 * pages)
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(compiling, "_programs", collections.OrderedDict())
    monkeypatch.setattr(compiling, "_MAX_PROGRAMS", 2)
    assert alive_after(11) == alive_after(12) == alive_after(13)


def test_temperature_last_filters_the_unscaled_logits(model):
    def tokens(**settings):
        return jaxops.generate(
            model, PROMPT, temperature=1e3, min_p=0.99, **settings, **EXACT
        ).tokens

    greedy = jaxops.generate(model, PROMPT, **EXACT).tokens
    assert tokens(temperature_last=True) == greedy != tokens()


def test_typical_p_keeps_the_token_nearest_the_entropy(model):
    logits = tiny.logits("llama")[len(PROMPT) - 1].astype(np.float64)
    logits = np.delete(logits, 2)  # The banned end token.
    surprise = np.log(np.exp(logits).sum()) - logits
    nearest = np.argmin(np.abs(surprise - np.exp(-surprise) @ surprise))
    completion = jaxops.generate(model, PROMPT, temperature=1.0, typical_p=1e-6, **EXACT)
    assert completion.tokens[0] == nearest + (nearest >= 2)


def test_logit_bias_forces_and_bans(model):
    assert jaxops.generate(model, PROMPT, logit_bias={7: 1e3}, **EXACT).tokens == [7] * 12
    first = jaxops.generate(model, PROMPT, **EXACT).tokens[0]
    assert first not in jaxops.generate(model, PROMPT, logit_bias={first: -np.inf}, **EXACT).tokens


def test_a_cache_that_grows_changes_nothing(load, monkeypatch):
    model = load("hybrid")
    settings = EXACT | {"max_new_tokens": 400, "temperature": 1.0, "presence_penalty": 0.5}
    expected = jaxops.generate(model, PROMPT, **settings).tokens
    monkeypatch.setattr(sizes, "_FIRST_LENGTH_ON_KERNELS", 320)
    monkeypatch.setattr(sizes, "_FIRST_LENGTH", 320)
    monkeypatch.setattr(sizes, "_FIRST_TOKENS_PER_ROW", 0)
    dtype = settings.pop("cache_dtype")
    for bound, pages in (None, 40), (500, 16):  # With a bound, only a sequence's table grows.
        engine = jaxops.Engine(model, max_sequences=1, cache_tokens=bound, cache_dtype=dtype)
        assert engine.generate(PROMPT, **settings).tokens == expected
        assert engine.load()["pages"] == engine._batcher.target.capacity.longest == pages


def test_a_reply_with_no_limit_starts_in_little_memory(load):
    settings = {"max_new_tokens": 2**62, "logit_bias": {2: 1e3}}  # The end token.
    assert jaxops.generate(load("mamba2"), PROMPT, **settings).finish_reason == "stop"


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_nan_logits_raise(model, draft):
    forced = {"logit_bias": {7: 1e4}, "draft": draft, **EXACT}
    broken = tiny.with_weights(model, embedding=model.weights.embedding.at[7].set(jnp.nan))
    with pytest.raises(ValueError, match="logits are NaN"):
        jaxops.generate(broken, [1, 2, 1, 2, 1], **forced)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mirostat": 2}, "do nothing at temperature 0"),
        ({"negative_prompt": [1]}, "negative_prompt does nothing"),
        ({"draft_tokens": 4}, "draft_tokens does nothing"),
        ({"context_size": 10**6}, "made for a context of"),
    ],
)
def test_a_setting_that_cannot_do_its_job_is_named(model, settings, message):
    with pytest.warns(UserWarning, match=message) as warned:
        jaxops.generate(model, PROMPT, max_new_tokens=0, **settings)
    assert warned[0].filename == __file__


def test_there_may_be_nothing_to_generate(model):
    assert jaxops.generate(model, []) == []
    for settings in [{"max_new_tokens": 0}, {"context_size": len(PROMPT)}]:
        completion = jaxops.generate(model, np.array(PROMPT), **settings)
        assert (completion.tokens, completion.finish_reason) == ([], "length")


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (PROMPT, {"context_size": 8}, "has 9 tokens, more than the context size of 8"),
        ([0] * 2049, {}, "more than the context size of 2048"),
        ([[1], []], {}, "prompt is empty"),
        ([1, tiny.VOCAB], {}, "token 48 is outside the vocabulary"),
        (np.zeros(0, int), {}, "prompt is empty"),
        ([True, False], {}, "must be text, messages or token ids"),
        ({1, 2}, {}, "must be text, messages or token ids"),
        (bytearray(b"\1"), {}, "must be text, messages or token ids"),
        (PROMPT, {"chat": "false"}, "chat must be True or False"),
        (PROMPT, {"temperature": np.ones(2)}, "temperature must be a finite number"),
        (PROMPT, {"logit_bias": {1: np.ones(2)}}, r"logit_bias\[1\] must be"),
        (PROMPT, {"stop": [2]}, "stop must be strings"),
        (PROMPT, {"cache_dtype": np.dtype(float)}, "cache_dtype must be one of"),
        ([[1.5]], {}, "must be text, messages or token ids"),
        ("text", {}, "no tokenizer"),
        (PROMPT, {"stop": "x"}, "no tokenizer"),
        (PROMPT, {"stop": [""]}, "stop must be strings"),
        (PROMPT, {"temperature": -1}, "temperature must be a finite number, at least 0"),
        (PROMPT, {"top_p": np.nan}, "top_p must be"),
        (PROMPT, {"max_new_tokens": 1.5}, "max_new_tokens must be an integer"),
        (PROMPT, {"cache_dtype": "q4_0"}, "cache_dtype must be one of"),
        (PROMPT, {"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        (PROMPT, {"mirostat": 3}, "mirostat must be an integer, at least 0, at most 2"),
        (PROMPT, {"mirostat_tau": -1}, "tau must be"),
        (PROMPT, {"guidance_scale": np.inf}, "guidance_scale must be"),
        (PROMPT, {"guidance_scale": 2, "negative_prompt": [[1], [2]]}, "or a list of 1, got 2"),
        (PROMPT, {"guidance_scale": 2, "negative_prompt": [48]}, "negative prompt's token 48"),
        (PROMPT, {"draft": "small"}, "draft must be a model"),
        (PROMPT, {"draft_tokens": -1}, "draft_tokens must be"),
        (PROMPT, {"logit_bias": {99: 1.0}}, "token 99 is outside the vocabulary"),
        (PROMPT, {"logit_bias": {1: np.inf}}, r"logit_bias\[1\] must be"),
        (PROMPT, {"logit_bias": dict.fromkeys(range(48), -np.inf)}, "leave no token"),
    ],
)
def test_a_bad_request_is_refused_by_name(model, prompt, settings, message):
    with pytest.raises(ValueError, match=message):
        jaxops.generate(model, prompt, **settings)
