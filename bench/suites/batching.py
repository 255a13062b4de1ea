"""Many requests at once: beside llama.cpp's batched decoding, and beside the same work in parts."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jaxops
from bench.case import OURS, Case, Run
from bench.models import files, llama_cpp_batches
from bench.models.requests import Requests, random_prompts

_SEQUENCES, _PREFIX = 16, 1000
_MIXED_PROMPTS = 20, 150, 6, 45, 256, 12, 75, 30, 4, 100, 17, 60, 9, 200, 35, 25
# llama.cpp batches only neighbouring sequences if each has a cache, so the last must end first.
_MIXED_REPLIES = range(32, 0, -2)


def _path(size: str, mix: str) -> Path:
    return files.gguf(f"HuggingFaceTB/SmolLM2-{size}-Instruct", mix)


@functools.lru_cache(1)
def _load(size: str, mix: str) -> Any:
    return jaxops.load(_path(size, mix))


def _beside_llama_cpp(size: str, mix: str, name: str, *lengths: Any) -> Case:
    requests = Requests(functools.partial(_load, size, mix), *lengths)
    peer = functools.partial(llama_cpp_batches.prepare, lambda: _path(size, mix), requests)
    return Case(
        f"SmolLM2-{size} {mix}, {name}",
        {OURS: requests.ours, "llama.cpp": peer},
        tokens=sum(requests.new_tokens),
        tolerance=1.0,  # Each rounds activations its way, which moves logits by some tenths.
        error=lambda regrets, _: float(regrets.max()),
    )


def _first_tokens(*calls: list[list[int]], after: list[int] | None = None) -> Callable[[], Run]:
    """Of each call's prompts, on an engine that has read only the prompt `after`."""

    def prepare() -> Run:
        model = _load("360M", "q4_0")
        engine = jaxops.Engine(model)

        def first_tokens(prompts: list[list[int]]) -> list[int]:
            replies = engine.generate(prompts, max_new_tokens=1, ignore_eos=True)
            return [reply.tokens[0] for reply in replies]

        def reset() -> None:
            engine.model = model  # This drops the cached prefixes.
            if after:
                first_tokens([after])

        return Run(lambda: [token for call in calls for token in first_tokens(call)], reset=reset)

    return prepare


def cases() -> Iterator[Case]:
    for size, steps in ("360M", 32), ("1.7B", 16):
        for mix in "q4_0", "q8_0":
            lengths = [1] * _SEQUENCES, [steps] * _SEQUENCES
            yield _beside_llama_cpp(size, mix, f"{_SEQUENCES} × decode {steps}", *lengths)
    yield _beside_llama_cpp("360M", "q4_0", "16 mixed requests", _MIXED_PROMPTS, _MIXED_REPLIES)

    prompts = random_prompts([512] + [16] * 15)
    yield Case(
        "SmolLM2-360M q4_0, a prompt of 512 and 15 of 16",
        {OURS: _first_tokens(prompts), "one by one": _first_tokens(*([p] for p in prompts))},
        tolerance=0,
    )
    prefix, *endings = random_prompts([_PREFIX, 16, 16])
    first, second = (prefix + ending for ending in endings)
    yield Case(
        f"SmolLM2-360M q4_0, a prompt of {len(second)} with {_PREFIX} seen before",
        {OURS: _first_tokens([second], after=first), "none seen": _first_tokens([second])},
        tolerance=0,
    )
