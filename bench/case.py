"""A benchmark as data: who competes, on what work, and how their answers must agree."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

import jaxops

OURS = "jaxops"


@dataclasses.dataclass(frozen=True)
class Run:
    """One contender, ready to be timed.

    Attributes:
        call: Does the work, and returns once it is finished.
        answer: Turns what `call` returns into the array that is compared, outside the timing.
        repeats: How many times one call does the work.
        reset: Runs before each call, outside the timing.
        note: Its settings, for the report.
        bytes: As for a `Case`, where only loading the data tells.
        times_itself: `call` returns the seconds that the work took, and no answer.
        perplexity: Its model's, to be shown beside the speed.
    """

    call: Callable[[], Any]
    answer: Callable[[Any], Any] = np.asarray
    repeats: int = 1
    reset: Callable[[], Any] = lambda: None
    note: str = ""
    bytes: int = 0
    times_itself: bool = False
    perplexity: float | None = None


def relative_error(answer: np.ndarray, ours: np.ndarray) -> float:
    """The norm of the difference over the norm of ours, which equal infinities do not affect."""
    answer, ours = (x.astype(np.float64).ravel() for x in (answer, ours))
    differ = answer != ours
    scale = np.linalg.norm(ours[np.isfinite(ours)]) or 1.0
    return float(np.linalg.norm(answer[differ] - ours[differ]) / scale)


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the report.

    Attributes:
        contenders: Each prepares a `Run`, and raises ImportError if its library is absent.
            One is named OURS.
        bytes: The least memory traffic that the work needs, where that is its limit.
        flops: Its float32 operations, where those are.
        tokens: Its tokens, if it is reported in tokens per second.
        tolerance: The largest `error` between a peer's answer and ours.
        curve: A curve's name and a context length, if it is a point in the plot against context.
        unranked: The contenders that are shown, but are no peers.
    """

    name: str
    contenders: Mapping[str, Callable[[], Run]]
    bytes: int = 0
    flops: int = 0
    tokens: int = 0
    tolerance: float = 1e-4
    error: Callable[[np.ndarray, np.ndarray], float] = relative_error
    curve: tuple[str, int] | None = None
    unranked: tuple[str, ...] = ()


def threads() -> int:
    """What every contender is given."""
    return jaxops.info()["threads"]


def shareable(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array that JAX takes without a copy, so that all contenders read the same memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def jax_run(
    function: Callable[..., Any],
    *arguments: Any,
    implementation: str | None = None,
    **settings: Any,
) -> Run:
    """Compiles `function` for arguments that are already on the device."""
    arguments = jax.device_put(arguments)
    with jaxops.options(implementation=implementation):
        program = jax.jit(function).lower(*arguments).compile()
    if implementation == "native" and "jaxops_" not in (program.as_text() or ""):
        raise RuntimeError("the program to be timed calls no kernel")
    return Run(lambda: jax.block_until_ready(program(*arguments)), **settings)


def import_torch() -> Any:
    import torch

    torch.set_num_threads(threads())
    torch.set_grad_enabled(False)
    return torch


def to_torch(x: np.ndarray) -> Any:
    torch = import_torch()
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)
