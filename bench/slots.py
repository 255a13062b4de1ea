"""A recurrent op's decoding step, with states that lie in slots of a pool."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

import jaxops
from bench.case import OURS, Case, Run, to_torch
from bench.limits import beyond_cache_bytes

SLOTS = 64
Arrays = dict[str, np.ndarray]


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def through_slots(
    name: str,
    op: Callable[..., Any],
    torch_step: Callable[..., Any],
    inputs: Arrays,
    row: tuple[int, ...],
) -> Case:
    """A loop of steps through enough pools that no state is still cached when its turn comes."""
    like_y = inputs["x" if "x" in inputs else "v"]
    batch, row_bytes = len(like_y), 4 * int(np.prod(row))
    pools = -(-beyond_cache_bytes() // (2 * SLOTS * row_bytes))
    rng = np.random.default_rng(0)
    steps = np.concatenate([rng.permutation(SLOTS) + i * SLOTS for i in range(pools)])
    steps = steps.astype(np.int32).reshape(-1, batch)

    def states() -> np.ndarray:
        return np.resize(normal(3, *row), (pools * SLOTS, *row))

    def with_jax(implementation: str) -> Run:
        @functools.partial(jax.jit, donate_argnums=0)
        def loop(pool: Any, steps: Any, inputs: Any) -> Any:
            def step(carry: Any, slots: Any) -> Any:
                return op(**inputs, state=carry[1], slots=slots), None

            return lax.scan(step, (like_y, pool), steps)[0]

        pool, arguments = jax.numpy.array(states()), jax.device_put((steps, inputs))
        with jaxops.options(implementation=implementation):
            program = loop.lower(pool, *arguments).compile()

        def call() -> Any:
            nonlocal pool
            y, pool = jax.block_until_ready(program(pool, *arguments))
            return y

        return Run(call, repeats=len(steps))

    def torch() -> Run:
        pool, tensors = to_torch(states()), {name: to_torch(x) for name, x in inputs.items()}

        def call() -> Any:
            for slots in to_torch(steps).long():
                y = torch_step(pool, slots, **tensors)
            return y

        return Run(call, repeats=len(steps))

    contenders = {
        OURS: lambda: with_jax("native"),
        "plain JAX": lambda: with_jax("xla"),
        "torch": torch,
    }
    return Case(f"{name}, {batch} of {SLOTS} slots", contenders, bytes=2 * batch * row_bytes)
