"""Guidance, penalties and mirostat inside `generate`, against one pass and NumPy."""

import collections

import numpy as np
import pytest

import jaxops
from tests.generation.support import EXACT, PROMPT, log_softmax, next_logits
from tests.models.scripted import REPLY

END = 2
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3}


def greedy(model, prompt, negative=None, scale=1.0, bias=None, penalised=False, window=None):
    """Logit bias, then guidance, then PENALTIES."""
    reply = []
    for _ in range(EXACT["max_new_tokens"]):
        logits = next_logits(model, prompt + reply)
        for token, value in ({END: -np.inf} | (bias or {})).items():
            logits[token] += value
        if negative:
            against = log_softmax(next_logits(model, negative + reply))
            logits = against + scale * (log_softmax(logits) - against)
        seen = (prompt + reply)[::-1][:window] if penalised else []
        for token in set(seen):
            logits[token] *= 1 / 1.5 if logits[token] > 0 else 1.5
        for token, count in collections.Counter(
            seen[: len(reply)] if window is None else seen
        ).items():
            logits[token] -= 0.4 * count + 0.3
        reply.append(int(logits.argmax()))
    return reply


@pytest.mark.parametrize("window", [None, 99, 3, 0])
def test_penalties_count_their_window(model, window):
    tokens = jaxops.generate(model, PROMPT, **PENALTIES, penalty_window=window, **EXACT).tokens
    assert tokens == greedy(model, PROMPT, penalised=True, window=window)
    assert (tokens == greedy(model, PROMPT)) == (window == 0)


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_only_a_window_makes_frequency_and_presence_count_the_prompt(scripted_model, penalty):
    def replies(**window):
        prompts = ["b" * 100 + ":", "[:"]
        completions = jaxops.generate(scripted_model, prompts, **{penalty: 50}, **window)
        return [completion.text for completion in completions]

    assert replies() == [REPLY, REPLY]
    assert REPLY not in replies(penalty_window=1000, max_new_tokens=30)


@pytest.mark.parametrize("negative", [[7, 3], None, [], list(range(3, 19))])
def test_guidance_reads_each_prompt_at_its_own_last_token(model, negative):
    tokens = jaxops.generate(model, PROMPT, negative_prompt=negative, guidance_scale=3, **EXACT)
    assert tokens.tokens == greedy(model, PROMPT, negative or PROMPT[-1:], 3)
    assert tokens.tokens != greedy(model, PROMPT)


def test_the_order_is_bias_then_guidance_then_penalties_in_a_batch(model):
    prompts, negatives, bias = [PROMPT, [5, 9]], [[7, 3], PROMPT], {4: 1.0, 11: 1.5, 30: -1.0}
    completions = jaxops.generate(
        model,
        prompts,
        negative_prompt=negatives,
        guidance_scale=2.5,
        logit_bias=bias,
        **PENALTIES,
        **EXACT,
    )
    for completion, prompt, negative in zip(completions, prompts, negatives, strict=True):
        assert completion.tokens == greedy(model, prompt, negative, 2.5, bias, penalised=True)


def test_a_longer_negative_prompt_meets_the_context_size_first(model):
    settings = {"negative_prompt": list(range(12)), "guidance_scale": 2, "context_size": 15}
    completion = jaxops.generate(model, PROMPT, **settings, **EXACT)
    assert (len(completion.tokens), completion.finish_reason) == (3, "length")


def test_a_negative_prompt_is_templated_in_a_chat(scripted_model):
    # Scale 0 follows the negative prompt alone, and only the template's colon starts the reply.
    settings = {"negative_prompt": "z", "guidance_scale": 0, "max_new_tokens": 3}
    assert jaxops.generate(scripted_model, "a:", **settings).text == "zzz"
    assert jaxops.generate(scripted_model, "a", chat=True, **settings).text == "[b]"


def test_mirostat_carries_mu_from_token_to_token(model):
    tau, eta = 2.2, 0.6
    settings = EXACT | {"max_new_tokens": 30, "temperature": 1.0}
    tokens = jaxops.generate(model, PROMPT, mirostat=2, tau=tau, eta=eta, **settings).tokens
    mu, surprises = 2 * tau, []
    for place, token in enumerate(tokens):
        logits = next_logits(model, PROMPT + tokens[:place])
        logits[END] = -np.inf
        bits = -log_softmax(logits) / np.log(2)
        kept = bits <= max(mu, bits.min()) + 1e-4
        assert kept[token]
        surprises.append(bits[token] + np.log2(np.sum(2.0 ** -bits[kept])))
        mu -= eta * (surprises[-1] - tau)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.3)
    assert jaxops.generate(model, PROMPT, mirostat=1, tau=tau, eta=eta, **settings).tokens != tokens
