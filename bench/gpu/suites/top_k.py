"""top_k beside lax.top_k and PyTorch."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax

import jaxops
from bench.case import OURS, Case, Run
from bench.gpu.runs import device_run, normal, torch_run


def _values(result: Any) -> np.ndarray:
    """Only the values are compared, since the peers break ties in their own ways."""
    return np.sort(np.asarray(result[0]).astype(np.float32))


def _case(rows: int, n: int, k: int, dtype: str = "float32", sorted: bool = True) -> Case:
    data = functools.partial(normal, rows, n, dtype=dtype)

    def with_jax(function: Any, **settings: Any) -> Run:
        return device_run(function, data(), answer=_values, **settings)

    def torch() -> Run:
        return torch_run(
            lambda x: x.topk(k, sorted=sorted), data(), lambda y: _values([y[0].float().cpu()])
        )

    ours = functools.partial(jaxops.top_k, k=k, sorted=sorted)
    contenders = {
        OURS: lambda: with_jax(ours, implementation="native"),
        "lax.top_k": lambda: with_jax(lambda x: lax.top_k(x, k)),
        "torch": torch,
    }
    if "is_stable" in inspect.signature(lax.top_k).parameters:
        unstable = functools.partial(lax.top_k, k=k, **{"is_stable": False})
        contenders["lax.top_k, unstable"] = lambda: with_jax(unstable)
    name = f"top_k {rows}×{n} k={k} {dtype}{'' if sorted else ' unsorted'}"
    return Case(name, contenders, tolerance=0)


def cases() -> Iterator[Case]:
    for rows in 1, 64:
        yield _case(rows, 151936, 50)
        yield _case(rows, 131072, 2048)
    yield _case(64, 151936, 50, "bfloat16")
    yield _case(4096, 8320, 2048, sorted=False)
    yield _case(4096, 1024, 16)
    yield _case(16384, 64, 6)
    yield _case(1, 64, 6)
    yield _case(64, 8192, 8192)
