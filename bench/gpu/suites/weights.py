"""The ops on packed weights, beside XLA's bfloat16 product and their plain JAX; and NVFP4."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from bench.case import OURS, Case
from bench.gpu.runs import device_run, normal, ours_and_plain
from jaxops._quant.formats import FORMATS

_BF16 = jnp.bfloat16


def _weight(kind: str, *shape: int) -> Any:
    if kind not in FORMATS:
        return normal(*shape, dtype=kind)
    with jax.default_device(jax.devices("cpu")[0]):  # Where the encoders have kernels.
        rows = jaxops.quantize(normal(256, shape[-1]), kind).to_ggml()
    data = jnp.tile(np.asarray(rows), (math.prod(shape[:-1]) // 256, 1))
    scale = 1 if kind == "nvfp4" else None
    return jaxops.QuantizedArray.from_ggml(data, kind, shape, global_scale=scale)


def _packed_bytes(kind: str, count: int) -> int:
    return count // FORMATS[kind].block_size * FORMATS[kind].block_bytes


def _linear(kind: str, tokens: int, out: int, width: int, plain: bool = False) -> Case:
    def arguments() -> tuple[Any, ...]:
        return normal(tokens, width, dtype=_BF16), _weight(kind, out, width)

    def dense() -> tuple[Array, Array]:
        x, weight = arguments()
        return x, jaxops.dequantize(weight, _BF16)

    contenders = ours_and_plain(jaxops.linear, arguments, implementation=None)
    if not plain:
        contenders = {
            OURS: contenders[OURS],
            "XLA, bfloat16": lambda: device_run(jnp.inner, *dense()),
        }
    size = _packed_bytes(kind, out * width) * (tokens == 1)
    return Case(f"linear {tokens}×{width} by {out}, {kind}", contenders, size, tolerance=0.02)


def _experts(kind: str, tokens: int, experts: int = 64, active: int = 6) -> Case:
    def arguments() -> tuple[Any, ...]:
        chosen = jaxops.top_k(normal(tokens, experts), active)[1]
        return normal(tokens, active, 1536, dtype=_BF16), _weight(kind, experts, 1024, 1536), chosen

    name = f"expert_linear {tokens}×1536 by 1024, {active} of {experts} experts, {kind}"
    return Case(name, ours_and_plain(jaxops.expert_linear, arguments), tolerance=0.02)


def _dequantize(kind: str, out: int = 8192, width: int = 4096) -> Case:
    function = functools.partial(jaxops.dequantize, dtype=_BF16)
    contenders = ours_and_plain(function, lambda: (_weight(kind, out, width),))
    size = _packed_bytes(kind, out * width) + 2 * out * width
    return Case(f"dequantize {out}×{width}, {kind} to bfloat16", contenders, size)


def _embed(kind: str, tokens: int) -> Case:
    contenders = ours_and_plain(
        jaxops.embed, lambda: (_weight(kind, 32768, 4096), jnp.arange(tokens) * 61)
    )
    return Case(f"embed {tokens}×4096, {kind}", contenders)


def _nvfp4(rows: int = 16384, width: int = 8192) -> Iterator[Case]:
    def sample(result: Any) -> np.ndarray:
        return np.concatenate(
            [np.asarray(x[-256:]).ravel() for x in jax.tree.leaves(result)], dtype="f"
        )

    x = functools.partial(normal, rows, width, dtype=_BF16)
    quantize = functools.partial(jaxops.quantize_nvfp4, layout="tiled")
    dequantize = functools.partial(jaxops.dequantize_nvfp4, layout="tiled", dtype=_BF16)
    size = rows * width * (32 + 8 + 1) // 16
    for name, contenders in {
        "quantize_nvfp4": ours_and_plain(quantize, lambda: (x(),), answer=sample),
        "dequantize_nvfp4": ours_and_plain(dequantize, lambda: quantize(x()), answer=sample),
    }.items():
        yield Case(f"{name} {rows}×{width} bfloat16, tiled", contenders, size, tolerance=0)


def cases() -> Iterator[Case]:
    yield from _nvfp4()
    for kind in "q4_0", "nvfp4", "q8_0", "q4_k", "q6_k":
        yield _linear(kind, 1, 28672, 8192)
    for tokens in 1, 16, 512:
        yield _linear("q4_0", tokens, 4096, 4096, plain=True)
    for kind, tokens in ("q8_0", 1), ("q8_0", 512), ("bfloat16", 1), ("bfloat16", 512):
        yield _experts(kind, tokens)
    yield _dequantize("q4_0")
    yield _dequantize("q6_k")
    yield _embed("q4_k", 512)
