"""What the sampling ops share: their argument checks, their random numbers, and plain-JAX steps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import checks
from jaxops._core.dispatch import Kernel, few_or_many
from jaxops._ops.top_k import order_keys

FLOAT32 = np.finfo(np.float32)
_MAX_GPU_VOCABULARY = 1 << 27  # A row's weights are summed in 64-bit fixed point.


def on_gpu(
    scratch: Callable[..., int] | None = None, logits: str = "logits", core_rank: int = 1
) -> dict[str, Kernel]:
    """The CUDA kernel of an op whose operand of this name and rank holds the logits."""

    def misfit(**arguments: Any) -> str | None:
        fits = arguments[logits].shape[-1] <= _MAX_GPU_VOCABULARY
        return None if fits else f"the vocabulary must be at most {_MAX_GPU_VOCABULARY}"

    def kind(**arguments: Any) -> str:
        return few_or_many(checks.count_rows(arguments[logits], core_rank))

    return {"cuda": Kernel(misfit=misfit, kind=kind, scratch=scratch)}


def checked(op: str, name: str, value: Any) -> Array:
    logits = checks.floats(op, name, value)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"{op}: {name} must have shape [..., V > 0], got {list(logits.shape)}")
    return logits


def setting(op: str, name: str, value: Any) -> Array:
    """A number, or one per row, as float32."""
    x = checks.array(op, name, value)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"{op}: {name} must hold real numbers, got {x.dtype}")
    return x.astype(jnp.float32)


def uniforms(op: str, key: Any, rows: tuple[int, ...], *core: int) -> Array:
    """Float32 [*rows, *core] in [0, 1), from one key or from a key per row."""
    key = checks.array(op, "key", key)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        try:
            key = jax.random.wrap_key_data(key)
        except TypeError:
            got = f"{key.dtype}{list(key.shape)}"
            raise TypeError(f"{op}: key must be a JAX random key, got {got}") from None
    if key.shape not in ((), rows):
        raise ValueError(f"{op}: key must have shape [] or {list(rows)}, got {list(key.shape)}")
    return _uniforms(key, rows[key.ndim :] + core)


@functools.partial(jax.jit, static_argnums=1)
def _uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    if key.ndim:
        return jax.vmap(lambda key: _uniforms(key, shape))(key)
    return jax.random.uniform(key, shape, jnp.float32)


def cleaned(logits: Array) -> Array:
    """Float32, with NaN as -inf."""
    logits = logits.astype(jnp.float32)
    return jnp.where(jnp.isnan(logits), -jnp.inf, logits)


def below_maximum(logits: Array) -> Array:
    """Each logit minus its row's largest. Infinite maxima give 0, so they share the probability."""
    maximum = lax.stop_gradient(logits).max(axis=-1, keepdims=True)
    at_infinity = (logits == maximum) & (maximum == jnp.inf)
    return jnp.where(at_infinity, 0, logits - jnp.maximum(maximum, FLOAT32.min))


def divided(x: Array, divisor: Array) -> Array:
    """XLA multiplies by the reciprocal, which for a huge divisor it flushes to zero."""
    shrink = jnp.where(divisor > 2.0**100, 2.0**-4, 1)
    return (x * shrink) / (divisor * shrink)


def total(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True)


def log_softmax(logits: Array) -> Array:
    """Never NaN: a row of -inf stays as it is."""
    scaled = below_maximum(cleaned(logits))
    weight = total(jnp.exp(scaled))
    return scaled - jnp.log(jnp.where(weight > 0, weight, 1))


@jax.jit
def leading(scores: Array, mass: Array, target: Array) -> Array:
    """Marks the fewest best-scoring tokens whose mass reaches `target` [..., 1]; at least one.

    Ties go to the lower index. The last score is found bit by bit, which costs 32 sums and no sort.
    """
    keys = order_keys(jnp.where(scores == 0, 0, scores))
    target = jnp.maximum(target, FLOAT32.tiny)

    def settle(bit: Array, last: Array) -> Array:
        raised = last ^ (jnp.int32(1) << (31 - bit))
        return jnp.where(total(jnp.where(keys >= raised, mass, 0)) >= target, raised, last)

    lowest = jnp.full_like(keys[..., :1], np.iinfo(np.int32).min)
    last = lax.fori_loop(np.int32(0), np.int32(32), settle, lowest)
    missing = jnp.maximum(target - total(jnp.where(keys > last, mass, 0)), FLOAT32.tiny)
    tied = jnp.where(keys == last, mass, 0)
    return (keys > last) | ((keys == last) & (jnp.cumsum(tied, axis=-1) - tied < missing))


def draw(weights: Array, uniform: Array) -> Array:
    """The first token at which the running weight passes `uniform` of the whole, or else 0."""
    running = jnp.cumsum(weights, axis=-1)
    index = lax.broadcasted_iota(jnp.int32, weights.shape, weights.ndim - 1)
    # Rounding must never pick a token of no weight.
    last = jnp.where(weights > 0, index, 0).max(axis=-1, keepdims=True)
    passed = (running > uniform[..., None] * running[..., -1:]) & (weights > 0)
    return jnp.where(passed, index, last).min(axis=-1)
