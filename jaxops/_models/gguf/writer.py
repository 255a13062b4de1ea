"""Makes what a GGUF file holds of a model that came from another kind of file."""

from typing import Any

import numpy as np

from jaxops._files.gguf import token_ids, vocabulary
from jaxops._files.gguf.container import Container, Value
from jaxops._models import families
from jaxops._models.gguf import rope
from jaxops._models.gguf.description import Description
from jaxops._models.source import Source


def describe(source: Source, name: str) -> Container:
    """Refuses a model that llama.cpp would run wrongly, or not at all."""
    config, tensors = source.config, dict(source.tensors)
    family = families.of_model_type(config.model_type)
    if family.reorders_heads:
        tensors = rope.reordered(config, tensors, to_gguf=True)
    file = Description(config, tensors, family.architectures[0])
    family.to_gguf(file)

    metadata: dict[str, Value] = {"general.architecture": file.architecture, "general.name": name}
    metadata |= {f"{file.architecture}.{key}": _typed(value) for key, value in file.keys.items()}
    tokens = vocabulary.describe(source.tokenizer, config.vocab_size)
    described = Container(tokens, {}).fields("the tokenizer")
    singled_out = config.end_tokens, config.suppressed_tokens
    rules = token_ids.describe_rules(*singled_out, config.vocab_size, described)
    return Container(metadata | tokens | rules, file.tensors)


def _typed(value: Any) -> Value:
    kinds: dict[type, Any] = {int: np.uint32, float: np.float32, bool: np.bool}
    return kinds[type(value)](value) if type(value) in kinds else value
