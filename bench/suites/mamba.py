"""The Mamba ops on prompts, which arithmetic limits, and in decoding, which memory does."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxops
from bench import gradients
from bench.case import OURS, Case, Run, import_torch, jax_run, to_torch
from bench.slots import Arrays, normal, through_slots

HEADS, STATE_SIZE, TAPS = 48, 128, 4


def _ssm_inputs(*tokens: int, size: int) -> Arrays:
    return {
        "x": normal(*tokens, HEADS, size),
        "dt": np.logaddexp(normal(*tokens, HEADS, seed=1) - 3, 0),
        "A": -np.exp(normal(HEADS, seed=2)),
        "B": normal(*tokens, 1, STATE_SIZE, seed=3),
        "C": normal(*tokens, 1, STATE_SIZE, seed=4),
        "D": normal(HEADS, seed=5),
    }


def _conv_inputs(*tokens: int, channels: int) -> Arrays:
    weights = {"weight": normal(channels, TAPS, seed=1), "bias": normal(channels, seed=2)}
    return {"x": normal(*tokens, channels)} | weights


def _prompt(op: Callable[..., Any], inputs: Arrays, implementation: str, **settings: Any) -> Run:
    return jax_run(
        lambda arrays: op(**arrays, **settings)[0], inputs, implementation=implementation
    )


def _granite() -> Any:
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid

    return modeling_granitemoehybrid


def _transformers(name: str, *arrays: np.ndarray, **settings: Any) -> Callable[[], Any]:
    return functools.partial(getattr(_granite(), name), *map(to_torch, arrays), **settings)


def _scan(tokens: int, size: int) -> Case:
    inputs = _ssm_inputs(1, tokens, size=size)
    with_jax = functools.partial(_prompt, jaxops.mamba_chunk_scan, inputs)

    def transformers() -> Run:
        *arrays, D = inputs.values()
        scan = _transformers("mamba2_chunk_scan", *arrays, chunk_size=64, D=to_torch(D))
        return Run(scan, note="chunks of 64")

    contenders = {
        OURS: lambda: with_jax("native"),
        "lax.scan": lambda: with_jax("xla", chunk_size=1),
        "chunked XLA": lambda: with_jax("xla"),
        "transformers": transformers,
    }
    name = f"chunk scan T={tokens}, {HEADS}×{size}, N={STATE_SIZE}"
    return Case(name, contenders, flops=4 * inputs["x"].size * STATE_SIZE)


def _conv(tokens: int, channels: int) -> Case:
    inputs = _conv_inputs(1, tokens, channels=channels)
    with_jax = functools.partial(_prompt, jaxops.causal_conv1d, inputs, activation="silu")

    def transformers() -> Run:
        x, weight, bias = inputs.values()
        conv = _transformers("causal_conv1d_fn", x.swapaxes(1, 2), weight, bias, activation="silu")
        return Run(conv, lambda y: y.mT.numpy())

    contenders = {
        OURS: lambda: with_jax("native"),
        "plain JAX": lambda: with_jax("xla"),
        "transformers": transformers,
    }
    return Case(f"conv T={tokens}, {channels} channels", contenders)


def _scan_with_gradients(tokens: int, size: int) -> Case:
    inputs, weights = _ssm_inputs(1, tokens, size=size), normal(1, tokens, HEADS, size, seed=9)

    def with_jax(implementation: str, chunk: int | None = None) -> Run:
        def op(**arrays: Any) -> Any:
            return jaxops.mamba_chunk_scan(**arrays, chunk_size=chunk)[0]

        note = f"chunks of {chunk}" if chunk else ""
        return gradients.with_jax(op, inputs, weights, implementation, note)

    def transformers() -> Run:
        scan = _granite().mamba2_chunk_scan
        return gradients.with_torch(
            lambda *tensors: scan(*tensors[:-1], 64, tensors[-1]), inputs, weights, "chunks of 64"
        )

    contenders = {
        OURS: lambda: with_jax("native"),
        "chunked XLA": lambda: with_jax("xla", 32),  # Its best size.
        "transformers": transformers,
    }
    name = f"chunk scan with gradients T={tokens}, {HEADS}×{size}, N={STATE_SIZE}"
    return Case(name, contenders, flops=14 * inputs["x"].size * STATE_SIZE)


def _conv_with_gradients(tokens: int, channels: int) -> Case:
    inputs, weights = (
        _conv_inputs(1, tokens, channels=channels),
        normal(1, tokens, channels, seed=9),
    )

    def op(**arrays: Any) -> Any:
        return jaxops.causal_conv1d(**arrays, activation="silu")[0]

    def transformers() -> Run:
        conv = _granite().causal_conv1d_fn
        return gradients.with_torch(lambda x, w, b: conv(x.mT, w, b, "silu").mT, inputs, weights)

    contenders = {
        OURS: lambda: gradients.with_jax(op, inputs, weights, "native"),
        "plain JAX": lambda: gradients.with_jax(op, inputs, weights, "xla"),
        "transformers": transformers,
    }
    return Case(f"conv with gradients T={tokens}, {channels} channels", contenders)


def _state_update(batch: int, size: int) -> Case:
    def torch_step(pool: Any, slots: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any) -> Any:
        """In place and a slot at a time, which beats gathering the states."""
        decays, inputs, y = (dt * A).exp(), (dt[..., None] * x).flatten(1), D[:, None] * x
        for i, slot in enumerate(slots.tolist()):
            state = pool[slot].mul_(decays[i, :, None, None]).view(-1, STATE_SIZE)
            y[i].view(-1).addmv_(state.addr_(inputs[i], B[i, 0]), C[i, 0])
        return y

    name, inputs = f"state update {HEADS}×{size}, N={STATE_SIZE}", _ssm_inputs(batch, size=size)
    row = HEADS, size, STATE_SIZE
    return through_slots(name, jaxops.selective_state_update, torch_step, inputs, row)


def _conv_update(batch: int, channels: int) -> Case:
    def torch_step(pool: Any, slots: Any, x: Any, weight: Any, bias: Any) -> Any:
        torch = import_torch()
        window = torch.cat([pool.index_select(0, slots), x[:, None]], 1)
        pool.index_copy_(0, slots, window[:, 1:])
        return torch.nn.functional.silu((window * weight.T.contiguous()).sum(1) + bias)

    op = functools.partial(jaxops.causal_conv1d_update, activation="silu")
    inputs = _conv_inputs(batch, channels=channels)
    return through_slots(
        f"conv update, {channels} channels", op, torch_step, inputs, (TAPS - 1, channels)
    )


def cases() -> Iterator[Case]:
    """Granite h-tiny has heads of 64 and 3328 channels; h-350m has 32 and 1792."""
    yield _scan(2048, 64)
    yield _scan(256, 32)
    yield _conv(256, 1792)
    yield _scan_with_gradients(2048, 64)
    yield _conv_with_gradients(2048, 3328)
    for batch, size in (1, 64), (32, 64), (1, 32):
        yield _state_update(batch, size)
    for batch in 1, 32:
        yield _conv_update(batch, 3328)
