"""top_k beside lax.top_k, PyTorch and NumPy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from bench.case import OURS, Case, Run, import_torch, jax_run, shareable, to_torch

_ORDERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "random": lambda x: x,
    "ascending": np.sort,
    "all equal": np.ones_like,
    "mostly -inf": lambda x: np.where(x > 3, x, -np.inf),
    "periodic": lambda x: x + 10 * (np.arange(x.shape[-1]) % 16 == 0),
}


@functools.lru_cache(maxsize=1)
def _data(rows: int, n: int, dtype: str, order: str) -> np.ndarray:
    x = shareable((rows, n), jnp.dtype(dtype))
    x[:] = _ORDERS[order](np.random.default_rng(0).standard_normal((rows, n), np.float32))
    return x


def _values(result: Any) -> np.ndarray:
    """Only the values are compared, since the peers break ties in their own ways."""
    return np.sort(np.asarray(result[0], np.float32))


def _torch(x: np.ndarray, k: int, sorted: bool) -> Run:
    torch, tensor = import_torch(), to_torch(x)
    return Run(lambda: torch.topk(tensor, k, sorted=sorted), lambda y: _values([y[0].float()]))


def _numpy(x: np.ndarray, k: int, sorted: bool) -> Run:
    def call() -> tuple[np.ndarray, np.ndarray]:
        indices = np.argpartition(x, -k)[:, -k:]
        if sorted:
            indices = np.take_along_axis(indices, np.argsort(-np.take_along_axis(x, indices, 1)), 1)
        return np.take_along_axis(x, indices, 1), indices

    return Run(call, _values)


def _case(
    rows: int, n: int, k: int, dtype: str = "float32", order: str = "random", sorted: bool = True
) -> Case:
    data = functools.partial(_data, rows, n, dtype, order)
    ours = functools.partial(jaxops.top_k, k=k, sorted=sorted)
    contenders = {
        OURS: lambda: jax_run(ours, data(), implementation="native", answer=_values),
        "torch": lambda: _torch(data(), k, sorted),
    }
    if dtype == "float32":
        contenders["numpy"] = lambda: _numpy(data(), k, sorted)
    if dtype == "float32" or rows == 1:  # It sorts the rows of other dtypes, which takes seconds.
        contenders["lax.top_k"] = lambda: jax_run(lambda x: lax.top_k(x, k), data(), answer=_values)
    name = f"top_k {rows}x{n} k={k} {dtype} {order}{'' if sorted else ' unsorted'}"
    return Case(name, contenders, tolerance=0)


def _against_a_row_maximum(rows: int, n: int, k: int) -> Case:
    """A maximum is the least that any selection must do."""
    data = functools.partial(_data, rows, n, "float32", "random")

    def ours() -> Run:
        function = functools.partial(jaxops.top_k, k=k)
        return jax_run(function, data(), implementation="native", answer=lambda y: y[0][:, 0])

    def torch_maximum() -> Run:
        return Run(functools.partial(to_torch(data()).amax, -1))

    contenders = {
        OURS: ours,
        "jnp.max": lambda: jax_run(lambda x: x.max(-1), data()),
        "torch.amax": torch_maximum,
    }
    return Case(f"top_k {rows}x{n} k={k} against a row maximum", contenders, tolerance=0)


def cases() -> Iterator[Case]:
    for rows in 1, 64:
        yield _case(rows, 151936, 50)
        yield _case(rows, 151936, 50, "bfloat16")
        yield _case(rows, 131072, 2048)
    yield _against_a_row_maximum(64, 151936, 50)
    yield _case(64, 131072, 2048, sorted=False)
    yield _case(16384, 64, 6)
    yield _case(16384, 64, 6, "bfloat16")
    yield _case(4096, 1024, 16)
    for order in list(_ORDERS)[1:]:
        yield _case(16, 151936, 50, order=order)
