"""SmolLM2-1.7B, whose rows are long enough for K formats, beside llama.cpp and ik_llama.cpp."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jaxops
from bench.case import OURS, Case, Run
from bench.models import files, ik_llama_cpp, llama_cpp
from bench.models.work import TEXT, Work, logit_error
from jaxops._models import perplexity

_CHUNKS = 2
_path = functools.partial(files.gguf, "HuggingFaceTB/SmolLM2-1.7B-Instruct")


@functools.lru_cache(1)
def _load(mix: str) -> Any:
    return jaxops.load(_path(mix))


def _perplexity(engine: str, mix: str) -> float:
    if engine == OURS:
        return perplexity.measure(_load(mix), TEXT, max_chunks=_CHUNKS).perplexity
    return llama_cpp.perplexity(_path(mix), TEXT, _CHUNKS)


def _scored(prepare: Callable[[], Run], engine: str, mix: str) -> Run:
    return dataclasses.replace(prepare(), perplexity=_perplexity(engine, mix))


def _case(mix: str, decodes: bool) -> Case:
    load, path = functools.partial(_load, mix), functools.partial(_path, mix)
    work = Work(load, prompt_length=1, steps=31) if decodes else Work(load, 512, steps=0)
    engines: dict[str, Callable[[], Run]] = {
        OURS: work.ours,
        "llama.cpp": functools.partial(llama_cpp.prepare, [path], work),
    }
    if not decodes:
        engines = {
            name: functools.partial(_scored, each, name, mix) for name, each in engines.items()
        }
    tokens = (0, work.tokens) if decodes else (work.tokens, 0)
    for name, repack in ("ik_llama.cpp", False), ("ik_llama.cpp -rtr", True):
        engines[name] = functools.partial(ik_llama_cpp.prepare, path, *tokens, repack)
    return Case(
        f"SmolLM2-1.7B {mix}, {work.name}",
        engines,
        tokens=work.tokens,
        tolerance=0.1,  # Each rounds activations its way.
        error=logit_error,
    )


def cases() -> Iterator[Case]:
    for mix in "q8_0", "q4_k_m", "q3_k_m":
        for decodes in True, False:
            yield _case(mix, decodes)
