"""SmolLM2 from end to end, beside llama.cpp."""

import functools
from collections.abc import Iterator

import jaxops
from bench.case import OURS, Case
from bench.models import llama_cpp
from bench.models.work import Work

# The checkpoints are bfloat16; llama.cpp may be faster in either 16-bit type.
_GGUF_TYPES = {None: ["f16", "bf16"], "q8_0": ["q8_0"], "q4_0": ["q4_0"]}


def cases() -> Iterator[Case]:
    for size in ("135M", "360M"):
        repo = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        for quantize, types in _GGUF_TYPES.items():
            load = functools.cache(functools.partial(jaxops.load, repo, quantize=quantize))
            files = [functools.partial(llama_cpp.converted, repo, kind) for kind in types]
            for work in (Work(load, prompt_length=1, steps=127), Work(load, 512, steps=0)):
                yield Case(
                    f"SmolLM2-{size} {quantize or '16-bit'}, {work.name}",
                    {
                        OURS: work.ours,
                        "llama.cpp": functools.partial(llama_cpp.prepare, files, work),
                    },
                    tokens=work.tokens,
                    tolerance=0.1 if quantize else 0.03,  # Each engine rounds activations its way.
                )
