"""Contenders on a GPU, where a launch from Python takes longer than most kernels.

So each is one program, or one CUDA graph, that makes many calls. Every call has its own copy of
the large inputs, which keeps XLA from merging them, and large inputs out of the cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from bench.case import OURS, Run

PLAIN = "plain JAX"
_REPLAYS = 8  # Launched without waiting, so that the GPU has work queued.


def normal(*shape: int, dtype: Any = jnp.float32, seed: int = 0) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _copies(arguments: Any) -> int:
    size = sum(x.nbytes for x in jax.tree.leaves(arguments))
    return int(np.clip((1 << 30) // size, 2, 16))


def _first_as_floats(result: Any) -> np.ndarray:
    return np.asarray(jax.tree.leaves(result)[0]).astype(np.float32)


def device_run(
    function: Callable[..., Any],
    *arguments: Any,
    implementation: str | None = None,
    answer: Callable[[Any], Any] = _first_as_floats,
    stateful: bool = False,
) -> Run:
    """A `stateful` function updates its first argument in place, and returns it last."""
    arguments = jax.device_put(arguments)
    inputs = [jax.tree.map(jnp.copy, arguments) for _ in range(_copies(arguments))]
    states = [each[0] for each in inputs] if stateful else []

    def calls(states: list[Any], inputs: list[Any]) -> list[Any]:
        if stateful:
            inputs = [(state, *rest) for state, rest in zip(states, inputs, strict=True)]
        return [once(*each) for each in inputs]

    once = jax.jit(function)
    inputs = [each[stateful:] for each in inputs]
    with jaxops.options(implementation=implementation):
        program = jax.jit(calls, donate_argnums=0).lower(states, inputs).compile()
    if implementation == "native" and "jaxops_" not in (program.as_text() or ""):
        raise RuntimeError("the program to be timed calls no kernel")

    def call() -> Any:
        for _ in range(_REPLAYS):
            results = program(states, inputs)
            states[:] = [result[-1] for result in results] if stateful else []
        return jax.block_until_ready(results[-1])

    return Run(call, answer, repeats=_REPLAYS * len(inputs))


def ours_and_plain(
    function: Callable[..., Any],
    arguments: Callable[[], tuple[Any, ...]],
    implementation: str | None = "native",
    **settings: Any,
) -> dict[str, Callable[[], Run]]:
    """The kernel, and the same op in plain JAX."""

    def run(implementation: str | None) -> Run:
        return device_run(function, *arguments(), implementation=implementation, **settings)

    return {OURS: functools.partial(run, implementation), PLAIN: functools.partial(run, "xla")}


def torch_run(function: Callable[..., Any], x: Array, answer: Callable[[Any], Any]) -> Run:
    import torch

    if not torch.cuda.is_available():
        raise ImportError("this PyTorch has no CUDA")
    inputs = [torch.from_dlpack(x.block_until_ready()).clone() for _ in range(_copies(x))]
    function(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(each) for each in inputs]

    def call() -> Any:
        for _ in range(_REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
        return results[-1]

    return Run(call, answer, repeats=_REPLAYS * len(inputs))
