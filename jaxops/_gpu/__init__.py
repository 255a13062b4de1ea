"""Declares what the GPU kernels can do, and where they are the default."""

import dataclasses
from collections.abc import Container

from jaxops._core.dispatch import Kernel
from jaxops._gpu import attention, mamba, selection, weights

CUDA = attention.CUDA | mamba.CUDA | selection.CUDA | weights.CUDA

# What each op's substitute calls.
_SUBSTITUTES = {"attention": "cudnn", "linear": "dequantize"}

# A kernel's name, or "cudnn", goes here once `.ci/check-gpu` has passed on a GPU, and has shown
# it beating plain JAX at the shapes that it prefers.
PROVEN: frozenset[str] = frozenset()


def declare(proven: Container[str]) -> None:
    """Only what is `proven` becomes a default. Programs already traced do not change."""
    for op, kernel in CUDA.items():
        if op.name not in proven:
            kernel = dataclasses.replace(kernel, preferred=None)
        if _SUBSTITUTES.get(op.name) not in proven:
            kernel = dataclasses.replace(kernel, substitute=Kernel().substitute)
        op.kernels["cuda"] = kernel
    for op, kernel in selection.ROCM.items():
        op.kernels["rocm"] = kernel


def declare_all() -> None:
    """For the tests and benchmarks that decide which kernels are proven."""
    declare({op.name for op in CUDA} | set(_SUBSTITUTES.values()))


declare(PROVEN)
