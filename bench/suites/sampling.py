"""The sampling ops beside the usual sort-based code in PyTorch and JAX, and their own plain JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from bench.case import OURS, Case, Run, import_torch, jax_run, to_torch

_VOCABULARY = 151936
_SPREADS = {"flat": 1.0, "peaked": 4.0}


def _logits(*rows: int, shape: str = "peaked", seed: int = 0) -> np.ndarray:
    normal = np.random.default_rng(seed).standard_normal((*rows, _VOCABULARY), np.float32)
    return normal * _SPREADS[shape]


def sorting_jax(key: Array, logits: Array, top_p: Array) -> Array:
    p = jax.nn.softmax(logits)
    ordered = -jnp.sort(-p)
    least = jnp.where(jnp.cumsum(ordered, -1) - ordered < top_p, ordered, 1).min(-1, keepdims=True)
    running = jnp.cumsum(jnp.where(p >= least, p, 0), -1)
    return (running <= jax.random.uniform(key, (len(p), 1)) * running[:, -1:]).sum(-1)


def _sorting_torch(key: Array, logits: np.ndarray, top_p: float) -> Run:
    torch, tensor = import_torch(), to_torch(logits)
    uniform = to_torch(np.array(jax.random.uniform(key, (len(logits), 1))))

    def call() -> Any:
        p = tensor.softmax(-1)
        ordered = p.sort(descending=True).values
        last = torch.searchsorted(ordered.cumsum(-1), torch.full_like(uniform, top_p))
        running = (p * (p >= ordered.gather(-1, last))).cumsum(-1)
        return torch.searchsorted(running, uniform * running[:, -1:], right=True)[:, 0]

    return Run(call)


def token_distance(answer: np.ndarray, ours: np.ndarray) -> float:
    """All invert one distribution at the same numbers, so rounding moves a token only slightly."""
    return float(np.median(np.abs(answer - ours))) / _VOCABULARY


def _top_p(rows: int, shape: str) -> Case:
    def sample(key: Array, logits: Array, top_p: Array) -> Array:
        return jaxops.sample(key, logits, top_p=top_p)

    def arguments() -> tuple[Any, ...]:
        return jax.random.key(0), _logits(rows, shape=shape), 0.9

    contenders = {
        OURS: lambda: jax_run(sample, *arguments(), implementation="native"),
        "torch": lambda: _sorting_torch(*arguments()),
    }
    if rows == 1:
        contenders["jax, sorting"] = lambda: jax_run(sorting_jax, *arguments())
    return Case(f"sample top-p {rows}x{_VOCABULARY} {shape}", contenders, error=token_distance)


def _against_xla(name: str, function: Callable[..., Array], arguments: Callable[[], Any]) -> Case:
    def run(implementation: str) -> Run:
        return jax_run(function, *arguments(), implementation=implementation)

    contenders = {OURS: lambda: run("native"), "jaxops xla": lambda: run("xla")}
    return Case(f"{name} 1x{_VOCABULARY}", contenders)


def _with_key(*arguments: Any) -> tuple[Any, ...]:
    return jax.random.key(0), _logits(1), *arguments


def _sample(key: Array, logits: Array, settings: dict[str, Any]) -> Array:
    return jaxops.sample(key, logits, **settings)


def cases() -> Iterator[Case]:
    for shape in _SPREADS:
        yield _top_p(1, shape)
    yield _top_p(16, "flat")
    for name, settings in {
        "greedy": {"temperature": 0.0},
        "no filter": {"temperature": 0.8},
        "top-k, top-p, min-p": {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        "typical": {"typical_p": 0.9},
        "top-p 0.9": {"top_p": 0.9},
    }.items():
        yield _against_xla(f"sample {name}", _sample, functools.partial(_with_key, settings))
    yield _against_xla(
        "filter_logits top-p", lambda z: jaxops.filter_logits(z, top_p=0.9), lambda: (_logits(1),)
    )
    yield _against_xla("mirostat", lambda *x: jaxops.mirostat(*x)[1], lambda: _with_key(10.0))
    yield _against_xla(
        "apply_guidance", jaxops.apply_guidance, lambda: (_logits(1), _logits(1, seed=1), 1.5)
    )
    yield _against_xla(
        "apply_penalties",
        functools.partial(jaxops.apply_penalties, repetition=1.1, frequency=0.1),
        lambda: (_logits(1), np.arange(1024) % 300 * 500),
    )
    yield _against_xla(
        "speculative_verify K=4",
        lambda *x: jaxops.speculative_verify(*x)[0],
        lambda: (jax.random.key(0), np.array([[1, 2, 3, 4]]), _logits(1, 4), _logits(1, 5)),
    )
