"""RoPE's settings in `config.json`, in the spellings of transformers 4 and 5."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops._files.fields import Fields
from jaxops._models.blocks.rope import LongRope, Rope, Yarn

_LONGEST = "max_position_embeddings"
_STILL = 1e30  # The divisor of a pair that does not turn, as in GGUF.


def read(fields: Fields, head_dim: int, *, may_be_partial: bool = False) -> Rope:
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = fields.section(key)
    if any(isinstance(value, dict) for value in given.values.values()):
        fields.refuse(key, "the same for every type of layer")
    kind = given.text("rope_type", given.text("type", "default"))
    if kind not in _KINDS:
        raise ValueError(
            f"the RoPE kind {kind!r:.80} is not supported; these are: {', '.join(_KINDS)}"
        )
    source, part = _part(fields, given)
    is_whole = kind == "proportional" or not may_be_partial
    if part > 1 or (part < 1 and is_whole and kind != "proportional"):
        source.refuse("partial_rotary_factor", "1" if is_whole else "at most 1")
    plain = Rope(head_dim if is_whole else int(head_dim * part), _theta(fields, given))
    return _KINDS[kind](plain, fields, given)


def _part(fields: Fields, given: Fields) -> tuple[Fields, float]:
    source = fields if given.get("partial_rotary_factor") is None else given
    return source, source.positive("partial_rotary_factor", 1)


def _theta(fields: Fields, given: Fields) -> float:
    for source in (given, fields):
        if source.get("rope_theta") is not None:
            return source.positive("rope_theta")
    usual = fields.positive("default_theta", 10000.0)
    if fields.section("rope_parameters").get("rope_theta", usual) != usual:
        raise ValueError(
            f"{fields.origin} is ambiguous: transformers drops the rope_theta of rope_parameters "
            "where there is a rope_scaling; merge the two"
        )
    return usual


def _original_context(fields: Fields, given: Fields) -> int:
    key, longest = "original_max_position_embeddings", fields.count(_LONGEST)
    return fields.count(key, given.count(key, longest, least=2), least=2)


def _stretch(fields: Fields, given: Fields) -> float:
    usual = fields.count(_LONGEST) / _original_context(fields, given)
    return given.positive("factor", usual)


def _linear(plain: Rope, fields: Fields, given: Fields) -> Rope:
    return dataclasses.replace(plain, factor=given.positive("factor"))


def _llama3(plain: Rope, fields: Fields, given: Fields) -> Rope:
    low, high = given.positive("low_freq_factor"), given.positive("high_freq_factor")
    if high <= low:
        given.refuse("high_freq_factor", "above low_freq_factor")
    turns = _original_context(fields, given) * plain.frequencies / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1)
    divisors = 1 / (kept + (1 - kept) / given.positive("factor"))
    return dataclasses.replace(plain, divisors=tuple(divisors.tolist()))


def _yarn(plain: Rope, fields: Fields, given: Fields) -> Rope:
    factor = _stretch(fields, given)
    usual = Yarn.magnitude(factor)
    if (own := given.scale("mscale", 0)) and (other := given.scale("mscale_all_dim", 0)):
        usual = Yarn.magnitude(factor, own) / Yarn.magnitude(factor, other)
    turns = given.scale("beta_fast", Yarn.fast), given.scale("beta_slow", Yarn.slow)
    yarn = Yarn(_original_context(fields, given), *turns, given.flag("truncate", True))
    magnitude = given.positive("attention_factor", usual)
    return dataclasses.replace(plain, factor=factor, yarn=yarn, magnitude=magnitude)


def _longrope(plain: Rope, fields: Fields, given: Fields) -> Rope:
    def divisors(key: str) -> tuple[float, ...]:
        values, pairs = given.items(key, float, int), plain.channels // 2
        if len(values) != pairs or not all(1e-18 <= x <= 1e18 for x in values):
            given.refuse(key, f"{pairs} positive numbers")
        return tuple(map(float, values))

    context = _original_context(fields, given)
    usual = math.sqrt(1 + math.log(max(_stretch(fields, given), 1), max(context, 2)))
    short, long = divisors("short_factor"), divisors("long_factor")
    return dataclasses.replace(
        plain,
        divisors=short,
        long=None if long == short else LongRope(context, long),
        magnitude=given.positive("attention_factor", usual),
    )


def _proportional(plain: Rope, fields: Fields, given: Fields) -> Rope:
    pairs = plain.channels // 2
    turning = int(_part(fields, given)[1] * plain.channels // 2)
    divisors = (1.0,) * turning + (_STILL,) * (pairs - turning)
    return dataclasses.replace(plain, factor=given.positive("factor", 1), divisors=divisors)


_KINDS: dict[str, Callable[[Rope, Fields, Fields], Rope]] = {
    "default": lambda plain, fields, given: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def describe(rope: Rope) -> dict[str, Any]:
    """As `rope_parameters`."""
    return {"rope_theta": rope.base} | _scaling(rope)


def _scaling(rope: Rope) -> dict[str, Any]:
    context, factor = "original_max_position_embeddings", {"factor": rope.factor}
    magnitude = {"attention_factor": rope.magnitude}
    if yarn := rope.yarn:
        ramp = {"beta_fast": yarn.fast, "beta_slow": yarn.slow, "truncate": yarn.truncate}
        return {"rope_type": "yarn", context: yarn.context} | ramp | factor | magnitude
    if not rope.divisors:
        return {"rope_type": "default"} if rope.factor == 1 else {"rope_type": "linear"} | factor
    if not rope.long and rope.magnitude == 1:
        if all(x == 1 or x > _STILL / 2 for x in rope.divisors):
            part = rope.divisors.count(1) / len(rope.divisors)
            return {"rope_type": "proportional", "partial_rotary_factor": part} | factor
        # Only the divisors are kept, so try the settings that models have had.
        usual = {"factor": max(rope.divisors), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        for size in (2**n for n in range(1, 24)):
            given = Fields({"rope_type": "llama3", context: size} | usual, "")
            found = _llama3(Rope(rope.channels, rope.base), Fields({_LONGEST: size}, ""), given)
            if np.allclose(found.divisors, rope.divisors, rtol=1e-5, atol=0):
                return given.values
    long = rope.long or LongRope(2, rope.divisors)
    divisors = {"short_factor": list(rope.divisors), "long_factor": list(long.divisors)}
    return {"rope_type": "longrope", context: long.context} | divisors | magnitude
