"""The input's gradient of `linear`. PyTorch gets the same weight, already decoded to float32."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxops
from bench.case import OURS, Case, Run, jax_run, to_torch
from bench.slots import normal


def _case(format: str, tokens: int, out: int, width: int) -> Case:
    def weight() -> jaxops.QuantizedArray:
        return jaxops.quantize(normal(out, width), format)

    def pull(cotangent: Any, weight: Any) -> Any:
        x = np.zeros((tokens, width), "f")
        return jax.vjp(lambda x: jaxops.linear(x, weight), x)[1](cotangent)[0]

    def torch() -> Run:
        left, right = map(to_torch, (cotangent, np.array(jaxops.dequantize(weight()))))
        return Run(lambda: left @ right)

    cotangent = normal(tokens, out, seed=1)
    contenders = {
        OURS: lambda: jax_run(pull, cotangent, weight().repack(), implementation="native"),
        "plain JAX": lambda: jax_run(pull, cotangent, weight(), implementation="xla"),
        "torch f32": torch,
    }
    name = f"linear backward {tokens}×{width} by {out}, {format}"
    return Case(name, contenders, flops=2 * tokens * out * width)


def cases() -> Iterator[Case]:
    yield _case("q4_0", 1024, 5120, 960)
    yield _case("q8_0", 1024, 960, 2560)
    yield _case("q4_k", 512, 2048, 2048)
    yield _case("q4_k", 16, 2048, 2048)
