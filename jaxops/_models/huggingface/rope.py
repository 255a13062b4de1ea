"""RoPE's frequencies, from `config.json` in the spellings of transformers 4 and 5."""

import math

import numpy as np

from jaxops._files.fields import Fields

_THETA = 10000.0


def frequencies(fields: Fields, head_dim: int) -> tuple[float, ...]:
    if head_dim % 2:
        raise ValueError(f"{fields.origin}: RoPE needs an even head size, got {head_dim}")
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = fields.section(key)
    if any(isinstance(value, dict) for value in rope.values.values()):
        fields.refuse(key, "the same for every type of layer")
    for source in (fields, rope):
        if source.get("partial_rotary_factor", 1) != 1:
            source.refuse("partial_rotary_factor", "1")
    result = _theta(fields, rope) ** (-np.arange(0, head_dim, 2) / head_dim)

    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        result /= rope.positive("factor")
    elif kind == "llama3":
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        if high <= low:
            rope.refuse("high_freq_factor", "above low_freq_factor")
        turns = _original_context(fields, rope) * result / math.tau
        kept = np.clip((turns - low) / (high - low), 0, 1)
        result *= kept + (1 - kept) / rope.positive("factor")
    elif kind != "default":
        raise ValueError(
            f"the RoPE kind {kind!r:.80} is not supported; these are: default, linear, llama3"
        )
    return tuple(result.tolist())


def _theta(fields: Fields, rope: Fields) -> float:
    for source in (rope, fields):
        if source.get("rope_theta") is not None:
            return source.positive("rope_theta")
    if fields.section("rope_parameters").get("rope_theta", _THETA) != _THETA:
        raise ValueError(
            f"{fields.origin} is ambiguous: transformers drops the rope_theta of rope_parameters "
            "where there is a rope_scaling; merge the two"
        )
    return _THETA


def _original_context(fields: Fields, rope: Fields) -> int:
    key = "original_max_position_embeddings"
    return fields.count(key, rope.count(key, fields.count("max_position_embeddings")))
