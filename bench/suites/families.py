"""The shapes of Qwen3.5-0.8B and Gemma-3-1B with random weights, beside llama.cpp."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxops
from bench.case import OURS, Case, import_torch
from bench.models import files, llama_cpp
from bench.models.work import Work, logit_error

# Random layers magnify the rounding of activations. On Qwen at q4_k_m, jaxops is 0.09 from the
# unrounded logits and llama.cpp 0.14, while another model would be about 1.
_TOLERANCE = 0.25
_CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
}


def _write(name: str, folder: Path) -> None:
    import_torch().manual_seed(0)
    import transformers

    config = transformers.AutoConfig.for_model(**_CONFIGS[name])
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)


def _gguf(name: str, mix: str) -> Path:
    return files.gguf(files.cached(name, functools.partial(_write, name)), mix)


@functools.lru_cache(1)
def _load(name: str, mix: str) -> Any:
    return jaxops.load(_gguf(name, mix))


def cases() -> Iterator[Case]:
    for name in _CONFIGS:
        for mix in "q8_0", "q4_k_m":
            load, path = (functools.partial(function, name, mix) for function in (_load, _gguf))
            for work in (Work(load, prompt_length=1, steps=31), Work(load, 512, steps=0)):
                yield Case(
                    f"{name} {mix}, {work.name}",
                    {
                        OURS: work.ours,
                        "llama.cpp": functools.partial(llama_cpp.prepare, [path], work),
                    },
                    tokens=work.tokens,
                    tolerance=_TOLERANCE,
                    error=logit_error,
                )
