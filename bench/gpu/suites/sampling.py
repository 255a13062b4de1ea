"""The sampling ops beside the usual sort-based code, and their own plain JAX."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

import jaxops
from bench.case import Case
from bench.gpu.runs import device_run, normal, ours_and_plain
from bench.suites.sampling import sorting_jax, token_distance

_VOCABULARY = 151936
_DRAFTS = 4


def _logits(*rows: int, seed: int = 0) -> Array:
    return 4 * normal(*rows, _VOCABULARY, seed=seed)


def _top_p(rows: int) -> Case:
    def sample(key: Array, logits: Array, top_p: Array) -> Array:
        return jaxops.sample(key, logits, top_p=top_p)

    def arguments() -> tuple[Any, ...]:
        return jax.random.key(0), _logits(rows), 0.9

    contenders = ours_and_plain(sample, arguments)
    contenders["sorting"] = lambda: device_run(sorting_jax, *arguments())
    return Case(f"sample top-p {rows}×{_VOCABULARY}", contenders, error=token_distance)


def _filters(rows: int) -> Case:
    function = functools.partial(jaxops.filter_logits, temperature=0.8, top_k=40, top_p=0.95)
    contenders = ours_and_plain(function, lambda: (_logits(rows),))
    return Case(f"filter_logits top-k and top-p {rows}×{_VOCABULARY}", contenders)


def _guidance(rows: int) -> Case:
    contenders = ours_and_plain(
        jaxops.apply_guidance, lambda: (_logits(rows), _logits(rows, seed=1), 1.5)
    )
    return Case(f"apply_guidance {rows}×{_VOCABULARY}", contenders)


def _verification(rows: int) -> Case:
    def arguments() -> tuple[Any, ...]:
        target = _logits(rows, _DRAFTS + 1)
        draft = target[:, :-1] + _logits(rows, _DRAFTS, seed=1) / 8
        return jax.random.key(0), draft.argmax(-1), draft, target

    contenders = ours_and_plain(jaxops.speculative_verify, arguments)
    name = f"speculative_verify {rows}×{_DRAFTS}×{_VOCABULARY}"
    return Case(name, contenders, error=token_distance)


def cases() -> Iterator[Case]:
    for case in _top_p, _filters, _guidance, _verification:
        yield from map(case, (1, 64))
