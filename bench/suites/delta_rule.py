"""The gated delta rule on prompts, which arithmetic limits, and in decoding, which memory does."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from bench import gradients
from bench.case import OURS, Case, Run, import_torch, jax_run, to_torch
from bench.slots import Arrays, normal, through_slots

KEY_HEADS, SIZE = 16, 128


def _inputs(*tokens: int, heads: int) -> Arrays:
    return {
        "q": normal(*tokens, KEY_HEADS, SIZE),
        "k": normal(*tokens, KEY_HEADS, SIZE, seed=1),
        "v": normal(*tokens, heads, SIZE, seed=2),
        "g": -np.logaddexp(normal(*tokens, heads, seed=3) - 3, 0),
        "beta": 1 / (1 + np.exp(normal(*tokens, heads, seed=4))),
    }


def _scanned(q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, decay, beta = token
        correction = beta[:, None] * (v - decay[:, None] * jnp.einsum("hk,hkv->hv", k, state))
        state = decay[:, None, None] * state + k[:, :, None] * correction[:, None]
        return state, jnp.einsum("hk,hkv->hv", q, state)

    heads = v.shape[2]
    q, k = (x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (jnp.repeat(x, heads // KEY_HEADS, axis=2) for x in (q * SIZE**-0.5, k))
    tokens = tuple(x[0] for x in (q, k, v, jnp.exp(g), beta))
    return lax.scan(step, jnp.zeros((heads, SIZE, SIZE)), tokens)[1]


def _prompt(tokens: int, heads: int) -> Case:
    inputs = _inputs(1, tokens, heads=heads)

    def op(*arrays: Array) -> Array:
        return jaxops.gated_delta_rule(*arrays, normalize=True)[0]

    def transformers() -> Run:
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        tensors = [to_torch(x) for x in inputs.values()]
        return Run(
            lambda: torch_chunk_gated_delta_rule(*tensors, use_qk_l2norm_in_kernel=True)[0],
            note="chunks of 64",
        )

    contenders = {
        OURS: lambda: jax_run(op, *inputs.values(), implementation="native"),
        "lax.scan": lambda: jax_run(_scanned, *inputs.values()),
        "chunked XLA": lambda: jax_run(op, *inputs.values(), implementation="xla"),
        "transformers": transformers,
    }
    name = f"delta rule T={tokens}, {heads}×{SIZE}×{SIZE}"
    return Case(name, contenders, flops=6 * inputs["v"].size * SIZE)


def _with_gradients(tokens: int, heads: int) -> Case:
    inputs, weights = _inputs(1, tokens, heads=heads), normal(1, tokens, heads, SIZE, seed=9)

    def op(**arrays: Any) -> Array:
        return jaxops.gated_delta_rule(**arrays, normalize=True)[0]

    def transformers() -> Run:
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        def theirs(*tensors: Any) -> Any:
            return torch_chunk_gated_delta_rule(*tensors, use_qk_l2norm_in_kernel=True)[0]

        return gradients.with_torch(theirs, inputs, weights, "chunks of 64")

    contenders = {
        OURS: lambda: gradients.with_jax(op, inputs, weights, "native"),
        "chunked XLA": lambda: gradients.with_jax(op, inputs, weights, "xla"),
        "transformers": transformers,
    }
    name = f"delta rule with gradients T={tokens}, {heads}×{SIZE}×{SIZE}"
    return Case(name, contenders, flops=22 * inputs["v"].size * SIZE)


def _step(batch: int) -> Case:
    def torch_step(pool: Any, slots: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
        """In place and a slot at a time, which beats gathering the states."""
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        decays, outputs = g.exp(), []
        for i, slot in enumerate(slots.tolist()):
            state = pool[slot].mul_(decays[i, :, None, None])
            correction = beta[i, :, None, None] * (v[i, :, None] - k[i, :, None] @ state)
            outputs.append(q[i, :, None] @ state.addcmul_(k[i, :, :, None], correction))
        return import_torch().stack(outputs) * SIZE**-0.5

    op = functools.partial(jaxops.gated_delta_rule, normalize=True)
    name, inputs = f"delta rule step {KEY_HEADS}×{SIZE}×{SIZE}", _inputs(batch, heads=KEY_HEADS)
    return through_slots(name, op, torch_step, inputs, (KEY_HEADS, SIZE, SIZE))


def cases() -> Iterator[Case]:
    """Qwen3.5-0.8B has 16 value heads, and Qwen3-Next 32."""
    yield _prompt(2048, 16)
    yield _prompt(256, 32)
    yield _with_gradients(2048, 16)
    yield _step(1)
    yield _step(32)
