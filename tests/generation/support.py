"""What the tests of generation share."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import jaxops
from jaxops._text.tokenizer import Tokenizer
from tests.models import tiny

EXACT = {"cache_dtype": jnp.float32, "ignore_eos": True, "max_new_tokens": 12}
PROMPT = tiny.TOKENS[:9].tolist()
TEMPLATE = "{% for message in messages %}{{ message.content | trim }}!{% endfor %}"


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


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


def with_letters(model):
    """Each token is a character, so a reply is encoded as it was drawn."""
    letters = {chr(ord("!") + token): token for token in range(tiny.VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return dataclasses.replace(model, tokenizer=Tokenizer(tokenizer.to_str(), TEMPLATE))
