"""Shapes and thread counts beside the other suites', to show whether the gains are general."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jaxops
from bench.case import OURS, Case, Run, threads
from bench.models import files, llama_cpp
from bench.models.work import LateWork, Work, logit_error
from bench.suites import linear

# Tokens, rows and width. Qwen2.5-0.5B is 896 wide, and Llama 3 70B is 8192.
_PRODUCTS = [
    (1, 4864, 896),
    (1, 1001, 1568),
    (1, 8192, 8192),
    (2, 4864, 896),
    (7, 3001, 3072),
    (17, 3001, 3072),
    (32, 4096, 8192),
    (301, 4864, 896),
]
_path = functools.partial(files.gguf, "HuggingFaceTB/SmolLM2-135M-Instruct", "q4_0")


@functools.cache
def _load() -> Any:
    return jaxops.load(_path())


def _on_threads(count: int, prepare: Callable[[], Run]) -> Run:
    def within(function: Callable[[], Any]) -> Any:
        with jaxops.options(threads=count):
            return function()

    run = within(prepare)
    call, reset = (functools.partial(within, step) for step in (run.call, run.reset))
    return dataclasses.replace(run, call=call, reset=reset, bytes=0)


def _model_case(work: Work, count: int, label: str = "") -> Case:
    peer = functools.partial(llama_cpp.prepare, [_path], work)
    engines: dict[str, Callable[[], Run]] = {OURS: work.ours, "llama.cpp": peer}
    return Case(
        f"SmolLM2-135M q4_0, {work.name}{label}",
        {name: functools.partial(_on_threads, count, engine) for name, engine in engines.items()},
        tokens=work.tokens,
        tolerance=0.1,
        error=logit_error,
    )


def _crowded_case(work: Work) -> Case:
    counts = {OURS: 4 * threads(), "jaxops on the usual threads": threads()}
    return Case(
        f"SmolLM2-135M q4_0, {work.name}, four times the threads",
        {name: functools.partial(_on_threads, count, work.ours) for name, count in counts.items()},
        tokens=work.tokens,
    )


def cases() -> Iterator[Case]:
    for kind in "q4_0", "q8_0", "float16":
        for shape in _PRODUCTS:
            yield linear.case(kind, *shape)
    for work in Work(_load, 1, steps=127), Work(_load, 512, steps=0):
        yield _model_case(work, 1, ", one thread")
        yield _crowded_case(work)
    for work in LateWork(_load, 4096, steps=128), Work(_load, 4096, steps=0):
        yield _model_case(work, threads())
