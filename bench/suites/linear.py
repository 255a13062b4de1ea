"""`linear` for one token, which memory limits, and for a prompt, which arithmetic does."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from bench import ggml
from bench.case import OURS, Case, Run, import_torch, jax_run, shareable, to_torch
from bench.limits import beyond_cache_bytes
from jaxops._quant.array import repacked_in_place
from jaxops._quant.formats import FORMATS

DENSE = ["bfloat16", "float16"]
QUANTIZED = [name for name, format in FORMATS.items() if format.choose]
_NOT_REPACKED = "jaxops not repacked"


def _matrix_bytes(kind: str, out: int, width: int) -> int:
    if kind in FORMATS:
        return out * width // FORMATS[kind].block_size * FORMATS[kind].block_bytes
    return out * width * jnp.dtype(kind).itemsize


def _rows(kind: str, width: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    if kind in FORMATS and kind not in QUANTIZED:  # No encoder: random codes under a scale of 1.
        blocks = rng.integers(256, size=(width, FORMATS[kind].block_bytes), dtype=np.uint8)
        blocks[:, :2] = np.ones(1, np.float16).view(np.uint8)
        return blocks.reshape(FORMATS[kind].block_size, -1)
    rows = rng.standard_normal((256, width), np.float32)
    return (
        np.asarray(jaxops.quantize(rows, kind).to_ggml()) if kind in FORMATS else rows.astype(kind)
    )


def _copies(rows: np.ndarray, out: int, copies: int) -> list[np.ndarray]:
    stack = shareable((copies, out, rows.shape[1]), rows.dtype)
    stack[:] = np.resize(rows, stack.shape[1:])
    return list(stack)


@functools.lru_cache(1)
def _matrices(kind: str, out: int, width: int, copies: int) -> list[np.ndarray]:
    """Copies of one matrix, or of its packed bytes, in memory that every contender reads."""
    return _copies(_rows(kind, width), out, copies)


def case(kind: str, tokens: int, out: int, width: int, repack: bool = False) -> Case:
    size = _matrix_bytes(kind, out, width)
    streams = tokens <= 16
    copies = -(-beyond_cache_bytes() // size) if streams else 1
    x = np.random.default_rng(1).standard_normal((tokens, width), np.float32)

    def matrices() -> list[np.ndarray]:
        return _matrices(kind, out, width, copies)

    def ours(repack: bool) -> Run:
        weights: list[Any] = jax.device_put(matrices())
        scale = jnp.ones(()) if kind == "nvfp4" else None
        if repack:  # As a model's are when it is loaded.
            fresh = _copies(matrices()[0], out, copies)
            weights = [repacked_in_place(w, scale, kind, padding=0) for w in fresh]
        elif kind in FORMATS:
            weights = [
                jaxops.QuantizedArray.from_ggml(w, kind, (out, width), global_scale=scale)
                for w in weights
            ]

        def chain(x: jax.Array, weights: list[Any]) -> jax.Array:
            for weight in weights:  # Each waits for the last, as a model's layers do.
                y = jaxops.linear(x, weight)
                x = jax.lax.dynamic_update_slice(x, x[:1, :1] + 0 * y[:1, :1], (0, 0))
            return y

        return jax_run(chain, x, weights, implementation="native", repeats=copies)

    def torch() -> Run:
        linear = import_torch().nn.functional.linear
        weights = [to_torch(w) for w in matrices()]
        narrow = to_torch(x).to(weights[0].dtype)
        return Run(
            lambda: [linear(narrow, w) for w in weights], lambda ys: ys[-1].float().numpy(), copies
        )

    contenders = {
        OURS: lambda: ours(repack),
        "ggml": lambda: ggml.matrix_products(x, matrices(), kind),
    }
    if kind not in FORMATS:
        contenders["torch"] = torch
    if repack:
        contenders[_NOT_REPACKED] = lambda: ours(False)
    return Case(
        f"linear {tokens}×{width} by {out}, {kind}",
        contenders,
        bytes=size if streams else 0,
        flops=0 if kind in FORMATS else 2 * tokens * out * width,
        tolerance=0.015,  # Each rounds x in its own way.
        unranked=(_NOT_REPACKED,),
    )


def cases() -> Iterator[Case]:
    prompt_kinds = [
        "float32",
        "bfloat16",
        "q8_0",
        "q4_0",
        "q3_k",
        "q4_k",
        "q6_k",
        "iq3_s",
        "iq3_xxs",
        "iq2_s",
    ]
    for shape, kinds in {
        (1, 14336, 4096): DENSE + list(FORMATS),
        (4, 14336, 4096): ["bfloat16", "q8_0", "q4_0", "q4_k"],
        (512, 2048, 2048): prompt_kinds,
    }.items():
        for kind in kinds:
            yield case(kind, *shape, repack=kind in FORMATS)
