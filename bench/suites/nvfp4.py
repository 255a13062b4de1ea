"""Quantising to NVFP4 with tiled scales."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxops
from bench.case import OURS, Case, Run, jax_run, to_torch


def _bytes(results: Any) -> np.ndarray:
    return np.concatenate([np.asarray(x).view(np.uint8).ravel() for x in results])


def cases() -> Iterator[Case]:
    x = np.random.default_rng(0).standard_normal((4096, 4096), np.float32).astype(jnp.bfloat16)

    def with_jax(implementation: str) -> Run:
        def quantize(x: Any) -> Any:
            return jaxops.quantize_nvfp4(x, layout="tiled")

        return jax_run(quantize, x, implementation=implementation, answer=_bytes)

    def torchao() -> Run:
        import torch
        from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
        from torchao.prototype.mx_formats.utils import to_blocked

        tensor = to_torch(x)

        def quantize() -> Any:
            scales, codes = nvfp4_quantize(tensor, 16, None)
            return codes.view(torch.uint8), to_blocked(scales).view(torch.uint8)

        return Run(quantize, _bytes)

    contenders = {
        OURS: lambda: with_jax("native"),
        "plain JAX": lambda: with_jax("xla"),
        "torchao": torchao,
    }
    yield Case(
        "NVFP4 quantise 4096×4096 bf16, tiled",
        contenders,
        bytes=x.nbytes + x.size * 9 // 16,
        tolerance=0,
    )
