"""The recurrent ops beside their plain JAX, and Mamba's chunks as models usually write them."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from bench.case import Case
from bench.gpu.runs import device_run, normal, ours_and_plain

_HEAD_SIZE, _STATE_SIZE, _CHUNK = 64, 128, 128


def _ssm_inputs(tokens: tuple[int, ...], heads: int, dtype: str) -> tuple[Array, ...]:
    x = normal(*tokens, heads, _HEAD_SIZE, dtype=dtype)
    dt = jax.nn.softplus(normal(*tokens, heads, seed=1) - 3)
    B, C = (normal(*tokens, 1, _STATE_SIZE, dtype=dtype, seed=seed) for seed in (2, 3))
    return x, dt, -jnp.exp(normal(heads, seed=4)), B, C


def _chunked(x: Array, dt: Array, A: Array, B: Array, C: Array) -> tuple[Array, Array]:
    """All chunks at once, with products in the dtype of x, and then a scan over their states."""

    def product(subscripts: str, a: Array, b: Array) -> Array:
        operands = a.astype(dtype), b.astype(dtype)
        return jnp.einsum(subscripts, *operands, preferred_element_type=jnp.float32)

    def carry(state: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.exp(chunk[0])[..., None, None] * state + chunk[1], state

    shape, dtype = x.shape, x.dtype
    x, dt, B, C = (
        v.reshape(len(v), -1, _CHUNK, *v.shape[2:]) for v in (x, dt, B[:, :, 0], C[:, :, 0])
    )
    logs, inputs = jnp.cumsum(dt * A, 2), x * dt[..., None]
    by_head = logs.swapaxes(2, 3)
    spans = jnp.where(
        jnp.tri(_CHUNK, dtype=bool), by_head[..., None] - by_head[..., None, :], -jnp.inf
    )
    mixing = product("bcin,bcjn->bcij", C, B)[:, :, None] * jnp.exp(spans)
    added = product("bcjhp,bcjn->cbhpn", inputs * jnp.exp(logs[:, :, -1:] - logs)[..., None], B)
    chunks = logs[:, :, -1].swapaxes(0, 1), added
    last, states = lax.scan(carry, jnp.zeros_like(added[0]), chunks, unroll=True)
    y = product("bchij,bcjhp->bcihp", mixing, inputs)
    y += product("bcin,cbhpn->bcihp", C, states) * jnp.exp(logs)[..., None]
    return y.reshape(shape).astype(dtype), last


def _scan(batch: int, tokens: int, heads: int, dtype: str) -> Case:
    arguments = functools.partial(_ssm_inputs, (batch, tokens), heads, dtype)
    contenders = ours_and_plain(jaxops.mamba_chunk_scan, arguments)
    contenders["chunked XLA"] = lambda: device_run(_chunked, *arguments())
    name = f"mamba_chunk_scan B={batch} T={tokens} {heads}×{_HEAD_SIZE} N={_STATE_SIZE} {dtype}"
    return Case(name, contenders, tolerance=0.01)


def _slots(batch: int) -> Array:
    return jnp.arange(batch)[::-1]


def _update(batch: int, heads: int) -> Case:
    def update(state: Array, slots: Array, *inputs: Array) -> tuple[Array, Array]:
        return jaxops.selective_state_update(state, *inputs, slots=slots)

    def arguments() -> tuple[Any, ...]:
        state = normal(batch, heads, _HEAD_SIZE, _STATE_SIZE)
        return state, _slots(batch), *_ssm_inputs((batch,), heads, "bfloat16")

    return Case(
        f"selective_state_update B={batch} {heads}×{_HEAD_SIZE} N={_STATE_SIZE}, through slots",
        ours_and_plain(update, arguments, stateful=True),
        bytes=2 * 4 * batch * heads * _HEAD_SIZE * _STATE_SIZE,
        tolerance=0.01,
    )


def _conv(batch: int, tokens: int, channels: int = 3328) -> Case:
    def convolve(state: Array, x: Array, weight: Array, slots: Array) -> tuple[Array, Array]:
        if tokens == 1:
            return jaxops.causal_conv1d_update(state, x, weight, activation="silu", slots=slots)
        return jaxops.causal_conv1d(x, weight, activation="silu", state=state, slots=slots)

    def arguments() -> tuple[Any, ...]:
        shapes = (batch, 3, channels), (batch, tokens, channels), (channels, 4)
        return *(normal(*shape, dtype="bfloat16") for shape in shapes), _slots(batch)

    return Case(
        f"causal_conv1d{'_update' * (tokens == 1)} B={batch} T={tokens} C={channels}",
        ours_and_plain(convolve, arguments, stateful=True),
        bytes=2 * 2 * batch * tokens * channels * (tokens > 1),
        tolerance=0.01,
    )


def _delta_rule(batch: int, tokens: int, heads: int, size: int = 128) -> Case:
    def recur(state: Array, slots: Array, *inputs: Array) -> tuple[Array, Array]:
        return jaxops.gated_delta_rule(*inputs, normalize=True, state=state, slots=slots)

    def arguments() -> tuple[Any, ...]:
        counts = enumerate([16, 16, heads])
        qkv = (normal(batch, tokens, n, size, dtype="bfloat16", seed=seed) for seed, n in counts)
        a, b = (normal(batch, tokens, heads, seed=seed) for seed in (3, 4))
        gates = -jax.nn.softplus(a - 3), jax.nn.sigmoid(b)
        return normal(batch, heads, size, size), _slots(batch), *qkv, *gates

    return Case(
        f"gated_delta_rule B={batch} T={tokens} {heads}×{size}×{size}, through slots",
        ours_and_plain(recur, arguments, stateful=True),
        bytes=2 * 4 * batch * heads * size * size * (tokens == 1),
        tolerance=0.01,
    )


def cases() -> Iterator[Case]:
    yield _scan(4, 4096, 48, "bfloat16")
    yield _scan(1, 512, 48, "float32")
    yield _update(64, 128)
    yield _update(1, 48)
    yield _conv(4, 4096)
    yield _conv(64, 1)
    yield _delta_rule(1, 2048, 16)
    yield _delta_rule(64, 1, 32)
