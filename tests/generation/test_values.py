"""Prompts and settings, in the types that people have them in."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.generation.support import EXACT, PROMPT
from tests.models.scripted import REPLY

LISTS = [tuple, iter, collections.deque, np.array]
ROWS = [*LISTS, jnp.array, np.uint8, lambda ids: list(jnp.array(ids))]
SETTINGS = {
    "max_new_tokens": 12,
    "temperature": 2.0,
    "top_k": 9,
    "typical_p": 0.875,
    "top_p": 0.875,
    "min_p": 0.03125,
    "temperature_last": True,
    "repetition_penalty": 1.5,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.25,
    "penalty_window": 4,
    "mirostat": 0,
    "tau": 4.0,
    "eta": 0.5,
    "seed": 7,
    "guidance_scale": 1.0,
    "chat": False,
    "ignore_eos": True,
    "context_size": 100,
    "draft_tokens": 0,
    "threads": 1,
    "threads_batch": 1,
}


@pytest.mark.parametrize("form", ROWS)
def test_ids_may_come_in_any_row(model, form):
    expected = jaxops.generate(model, PROMPT, **EXACT).tokens
    assert jaxops.generate(model, form(PROMPT), **EXACT).tokens == expected
    batch = jaxops.generate(model, (form(PROMPT) for _ in range(2)), **EXACT)
    assert [completion.tokens for completion in batch] == [expected] * 2


@pytest.mark.parametrize("form", LISTS)
def test_texts_messages_and_stops_may_come_in_any_list(scripted_model, form):
    completions = jaxops.generate(scripted_model, form(["a:", "<s>"]), stop=form(["{", "!"]))
    assert [completion.text for completion in completions] == ["[b]é", "."]
    messages = form([{"role": "user", "content": np.str_("hi"), "weight": np.float32(1)}])
    assert "".join(jaxops.stream(scripted_model, messages, chat=True, stop=None)) == REPLY
    guidance = {"negative_prompt": form(["z"]), "guidance_scale": 0, "max_new_tokens": 3}
    assert jaxops.generate(scripted_model, np.array("a:"), **guidance).text == "zzz"


def narrow(value):
    return {bool: np.bool, int: np.int8, float: jnp.bfloat16.dtype.type}[type(value)](value)


@pytest.mark.parametrize("form", [np.array, jnp.array, narrow])
def test_a_setting_may_be_a_scalar_of_numpy_or_jax(model, form):
    def tokens(settings, bias):
        return jaxops.generate(model, PROMPT, **settings, logit_bias=bias).tokens

    given = {name: form(value) for name, value in SETTINGS.items()}
    bias = {np.uint8(5): form(2.0), np.int64(6): form(-np.inf)}
    assert tokens(given, bias) == tokens(SETTINGS, {5: 2.0, 6: -np.inf})


def test_a_seed_may_be_a_key(model):
    def tokens(seed):
        return tuple(jaxops.generate(model, PROMPT, temperature=5.0, seed=seed, **EXACT).tokens)

    assert tokens(jax.random.key(3)) == tokens(jax.random.PRNGKey(3)) == tokens(3)
    keys = jax.random.split(jax.random.key(0))
    assert len({*map(tokens, keys), tokens(jax.random.key(3, impl="rbg")), tokens(0)}) == 4
    with pytest.raises(ValueError, match="seed must be one key, got 2"):
        tokens(keys)


@pytest.mark.parametrize("dtype", ["float32", np.float32, jnp.float32, np.dtype("float32")])
def test_the_caches_type_may_be_spelled_in_any_way(model, dtype):
    expected = jaxops.generate(model, PROMPT, **EXACT | {"cache_dtype": "f32"}).tokens
    assert jaxops.generate(model, PROMPT, **EXACT | {"cache_dtype": dtype}).tokens == expected
