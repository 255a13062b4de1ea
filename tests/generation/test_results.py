"""Log-probabilities, scores, several replies, and the settings of each prompt."""

import jax
import numpy as np
import pytest

import jaxops
from tests.generation.support import EXACT, PROMPT, log_softmax, next_logits
from tests.models import scripted, tiny
from tests.models.scripted import END_OF_TURN, REPLY

RANDOM = EXACT | {"temperature": 1.5}


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def test_logprobs_come_before_bias_penalties_and_temperature(model):
    steering = {"logit_bias": {7: 3.0}, "presence_penalty": 2, "top_k": 9, "temperature": 3}
    completion = jaxops.generate(model, PROMPT, logprobs=3, **steering, **EXACT)
    assert len(completion.logprobs) == len(completion.top_logprobs) == 12
    for place, token in enumerate(completion.tokens):
        expected = log_softmax(next_logits(model, PROMPT + completion.tokens[:place]))
        assert completion.logprobs[place] == pytest.approx(expected[token], abs=1e-4)
        best = np.argsort(-expected)[:3].tolist()
        assert list(completion.top_logprobs[place]) == best
        assert list(completion.top_logprobs[place].values()) == pytest.approx(expected[best], 1e-4)
    plain = jaxops.generate(model, PROMPT, **steering, **EXACT)
    assert (plain.tokens, plain.logprobs, plain.top_logprobs) == (completion.tokens, None, None)
    assert jaxops.generate(model, PROMPT, logprobs=0, **EXACT).top_logprobs == [{}] * 12


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_scores_are_those_of_transformers(load, name):
    long = np.random.default_rng(0).integers(tiny.VOCAB, size=600)
    long[:19] = tiny.TOKENS
    whole, one, short = jaxops.score(load(name), [long, [3], tiny.TOKENS], cache_dtype="f32")
    expected = [log_softmax(x)[t] for x, t in zip(tiny.logits(name), tiny.TOKENS[1:], strict=False)]
    assert (whole.dtype, whole.shape, one.shape) == (np.float32, (599,), (0,))
    np.testing.assert_allclose([short, whole[:18]], [expected] * 2, atol=1e-4)
    logits = load(name)([long], load(name).init_cache(1, 600, dtype="float32"))[0][0]
    np.testing.assert_allclose(
        whole, jax.nn.log_softmax(logits)[np.arange(599), long[1:]], atol=1e-4
    )


def test_a_draw_is_the_one_that_its_seed_its_place_and_its_position_give(model):
    prompts = [[5, 9], PROMPT]
    completion = jaxops.generate(model, prompts, seed=7, **RANDOM)[1]
    seed = np.random.SeedSequence(7).generate_state(4)[2:]
    for place, token in enumerate(completion.tokens):
        logits = next_logits(model, PROMPT + completion.tokens[:place])
        logits[2] = -np.inf
        key = seed + np.uint32(len(PROMPT) + place)
        assert token == jaxops.sample(key, np.float32(logits), temperature=1.5)


def test_each_prompt_may_have_its_own_settings(model):
    overrides = [
        {"seed": 5},
        {"temperature": 0, "max_new_tokens": 3, "logit_bias": {7: 99}},
        {"seed": 5, "mirostat": 2, "mirostat_tau": 1, "repetition_penalty": 2, "logprobs": 1},
        {"seed": 6, "guidance_scale": 3, "negative_prompt": [4, 4]},
    ]
    together = jaxops.generate(model, [PROMPT] * 5, overrides=[*overrides, None], tau=3, **RANDOM)
    alone = [jaxops.generate(model, PROMPT, **RANDOM | own) for own in overrides]
    assert tokens_of(together[:4]) == tokens_of(alone) and together[2].logprobs == alone[2].logprobs
    assert together[4].tokens == jaxops.generate(model, [PROMPT] * 5, **RANDOM)[4].tokens
    assert len({tuple(tokens) for tokens in tokens_of(together)}) == 5


def test_n_replies_differ_and_read_their_prompt_once(model):
    prompt = PROMPT * 12
    first, second = jaxops.generate(model, [prompt, [3]], n=3, **RANDOM)
    assert first[0].tokens == jaxops.generate(model, prompt, **RANDOM).tokens
    assert tokens_of(first) == tokens_of(jaxops.generate(model, prompt, n=4, **RANDOM))[:3]
    assert len({tuple(tokens) for tokens in tokens_of(first + second)}) == 6
    assert [completion.stats["cached_tokens"] for completion in first] == [0, 64, 64]


def test_no_seed_is_a_fresh_one(model):
    settings = RANDOM | {"seed": None, "temperature": 100}
    assert len({tuple(jaxops.generate(model, PROMPT, **settings).tokens) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("settings", "text", "last"),
    [
        ({"keep_end_token": True}, REPLY, END_OF_TURN),
        ({"stop_token_ids": np.array([*b"x}"])}, "[b]é{", ord("{")),
        ({"stop_token_ids": [ord("x")], "keep_end_token": True, "ignore_eos": True}, "[b]é{", 120),
        ({"stop": ["b", "x"], "min_new_tokens": 2}, "[b]é{", ord("x")),
        ({"stop_token_ids": [ord("]")], "min_new_tokens": 2}, "[b", ord("b")),
    ],
)
def test_where_a_reply_ends(scripted_model, settings, text, last):
    completion = jaxops.generate(scripted_model, "say:", logprobs=0, **settings)
    assert (completion.text, completion.tokens[-1], completion.finish_reason) == (
        text,
        last,
        "stop",
    )
    assert len(completion.logprobs) == len(completion.tokens)


@pytest.mark.parametrize("drafting", [{}, {"draft": "ngram", "draft_tokens": 7}])
@pytest.mark.parametrize("end", [END_OF_TURN, scripted.HEADER])
def test_end_tokens_are_banned_until_min_new_tokens(scripted_model, drafting, end):
    ending = {"logit_bias": {end: 1e3}, "stop_token_ids": [scripted.HEADER], "min_new_tokens": 21}
    completion = jaxops.generate(scripted_model, "zzz", **ending, **drafting)
    assert (completion.text, completion.finish_reason) == ("z" * 21, "stop")


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"overrides": [{}]}, ValueError, "a dict for each of 2 prompts, got 1"),
        ({"overrides": {"seed": 1}}, ValueError, "overrides must be a list of dicts"),
        ({"overrides": [{}, {"top_p": 2}]}, ValueError, "top_p must be"),
        ({"overrides": [{}, {"hot": 2}]}, TypeError, "no setting called 'hot'"),
        ({"overrides": [{}, {"threads": 2}]}, TypeError, "threads is a setting of the engine"),
        ({"logprobs": 21}, ValueError, "logprobs must be an integer, at least 0, at most 20"),
        ({"n": 0}, ValueError, "n must be an integer, at least 1"),
        ({"stop_token_ids": [48]}, ValueError, "stop_token_ids: token 48 is outside"),
        ({"stop_token_ids": "ab"}, ValueError, "a token of stop_token_ids must be an integer"),
        ({"min_new_tokens": 257}, ValueError, "at most max_new_tokens, which is 256"),
        ({"min_new_tokens": 1, "stop_token_ids": range(48)}, ValueError, "leave no token"),
    ],
)
def test_a_bad_setting_is_refused_by_name(model, settings, error, message):
    with pytest.raises(error, match=message):
        jaxops.generate(model, [PROMPT] * 2, **settings)
