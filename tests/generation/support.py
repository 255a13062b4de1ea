"""What the tests of generation share."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.models import tiny

EXACT = {"cache_dtype": jnp.float32, "ignore_eos": True, "max_new_tokens": 12}
PROMPT = tiny.TOKENS[:9].tolist()


def next_logits(model, tokens):
    """From one pass over all the tokens, in float64."""
    padded = [tokens + [0] * (42 - len(tokens))]
    logits = model(padded, model.init_cache(1, 42, dtype=jnp.float32))[0]
    return np.asarray(logits, np.float64)[0, len(tokens) - 1]


def streamed(model, prompt, reply, **settings):
    """A stream in which any model writes the tokens of `reply`, of which none comes twice."""
    assert len(set(reply)) == len(reply)
    bias = {token: 1e3 * (len(reply) - place) for place, token in enumerate(reply)}
    settings |= {"logit_bias": bias, "presence_penalty": 1e6, "max_new_tokens": len(reply)}
    return jaxops.stream(model, prompt, **settings)


def perturbed(model, amount):
    """A draft that agrees with `model` only some of the time."""
    rng = np.random.default_rng(0)

    def shake(weight):
        weight = np.asarray(weight)
        return jnp.asarray(weight * rng.normal(1, amount, weight.shape).astype(weight.dtype))

    return jax.tree.map(shake, model)
