"""Granite 4.0 H's shapes from end to end: in Q8_0 beside llama.cpp, and beside transformers."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxops
from bench.case import OURS, Case, Run, import_torch
from bench.models import files, granite, llama_cpp
from bench.models.work import Work, logit_error

_MODELS = {"h-350m": granite.H_350M, "h-tiny-10-layers": granite.H_TINY_QUARTER}


def _folder(name: str) -> Path:
    return files.cached(f"granite-{name}", lambda path: granite.write(path, _MODELS[name]))


def _gguf(name: str) -> Path:
    return files.gguf(_folder(name), "q8_0")


@functools.lru_cache(1)
def _load(name: str) -> Any:
    return jaxops.load(_gguf(name))


def _transformers(name: str, work: Work) -> Run:
    torch = import_torch()
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # bfloat16 is faster on a CPU that has it. In float32 the experts would take 7 GB.
    is_narrow = "avx512_bf16" in jaxops.info()["isas"] or _MODELS[name]["num_local_experts"]
    dtype = "bfloat16" if is_narrow else "float32"
    model = transformers.AutoModelForCausalLM.from_pretrained(_folder(name), dtype=dtype).eval()
    steps = [torch.tensor([tokens]) for tokens in work.inputs]

    def call() -> Any:
        cache = None
        for tokens in steps:
            output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
            cache = output.cache
            output.logits.argmax()
        return output.logits

    return Run(
        call, lambda logits: logits.float().numpy(), note=f"{transformers.__version__}, {dtype}"
    )


def cases() -> Iterator[Case]:
    for name in _MODELS:
        load = functools.partial(_load, name)
        for work in (Work(load, prompt_length=1, steps=31), Work(load, 512, steps=0)):
            paths = [functools.partial(_gguf, name)]
            peers = {
                "llama.cpp": functools.partial(llama_cpp.prepare, paths, work),
                "transformers": functools.partial(_transformers, name, work),
            }
            yield Case(
                f"Granite {name} q8_0, {work.name}",
                {OURS: work.ours, **peers},
                tokens=work.tokens,
                tolerance=0.1,  # transformers' weights are not quantised.
                error=logit_error,
            )
