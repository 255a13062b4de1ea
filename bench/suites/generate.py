"""SmolLM2 from end to end, beside llama.cpp."""

import functools
from collections.abc import Iterator
from typing import Any

import jaxops
from bench.case import OURS, Case
from bench.models import files, llama_cpp
from bench.models.work import Work, logit_error

# jaxops reads the first file. The checkpoints are bfloat16, but llama.cpp may be faster in float16.
_MIXES = {"16-bit": ["bf16", "f16"], "q8_0": ["q8_0"], "q4_0": ["q4_0"], "q4_k_m": ["q4_k_m"]}


@functools.lru_cache(1)
def _load(repo: str, mix: str) -> Any:
    return jaxops.load(files.gguf(repo, mix))


def cases() -> Iterator[Case]:
    for size in ("135M", "360M"):
        repo = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        for name, mixes in _MIXES.items():
            load = functools.partial(_load, repo, mixes[0])
            paths = [functools.partial(files.gguf, repo, mix) for mix in mixes]
            for work in (Work(load, prompt_length=1, steps=127), Work(load, 512, steps=0)):
                peer = functools.partial(llama_cpp.prepare, paths, work)
                yield Case(
                    f"SmolLM2-{size} {name}, {work.name}",
                    {OURS: work.ours, "llama.cpp": peer},
                    tokens=work.tokens,
                    tolerance=0.03 if name == "16-bit" else 0.1,  # Each rounds activations its way.
                    error=logit_error,
                )
