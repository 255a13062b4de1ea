"""Chooses each row's next token from its logits."""

import jax
import numpy as np
from jax import Array

import jaxops
from jaxops._generation.settings import Settings
from jaxops._models.layers import pytree, static


@pytree
class Sampler:
    """Its numbers are arrays, so that changing one compiles nothing."""

    seeds: Array  # uint32 [B, 2]: the data of each row's key.
    bias: Array  # [V]
    is_end: Array  # bool [V]
    filters: dict[str, Array]
    temperature_last: bool = static()

    def __call__(self, logits: Array, positions: Array) -> Array:
        """A draw depends on its row and position, and not on how steps were grouped."""
        keys = jax.random.wrap_key_data(self.seeds, impl="threefry2x32")
        return jaxops.sample(
            jax.vmap(jax.random.fold_in)(keys, positions),
            logits + self.bias,
            temperature_last=self.temperature_last,
            **self.filters,  # type: ignore[arg-type]
        )


def create(settings: Settings, batch: int, vocab_size: int, end_tokens: set[int]) -> Sampler:
    bias = np.zeros(vocab_size, np.float32)
    for token, value in (settings.logit_bias or {}).items():
        if token >= vocab_size:
            raise ValueError(f"logit_bias: token {token} is outside the vocabulary of {vocab_size}")
        bias[token] = value
    is_end = np.isin(np.arange(vocab_size), list(end_tokens))
    if settings.ignore_eos:
        bias[is_end] = -np.inf
    if np.isneginf(bias).all():
        raise ValueError("logit_bias and ignore_eos leave no token to choose")

    filters: dict[str, np.generic] = {"top_k": np.int32(min(settings.top_k, vocab_size))}
    for name in ("temperature", "typical_p", "top_p", "min_p"):
        filters[name] = np.float32(getattr(settings, name))
    seeds = np.random.SeedSequence(int(settings.seed)).generate_state(2 * batch).reshape(batch, 2)
    return Sampler(*jax.device_put((seeds, bias, is_end, filters)), bool(settings.temperature_last))
