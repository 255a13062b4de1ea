"""RoPE as GGUF has it: the order of each head's rows, and the frequencies."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxops._files import tensors
from jaxops._files.fields import Fields
from jaxops._files.tensors import FLOATS, Tensor
from jaxops._models.blocks import Attention
from jaxops._models.blocks.rope import LongRope, Rope, Yarn
from jaxops._models.decoder import Config
from jaxops._models.parameters import split_name

_DIVISORS, _SHORT, _LONG = TENSORS = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
_KINDS = "none", "linear", "yarn", "longrope"
_NOT_IMPLEMENTED = {"alpha": (0,), "yarn_log_multiplier": (0,), "yarn_ext_factor": (-1, 1)}


def reordered(config: Config, given: Mapping[str, Tensor], *, to_gguf: bool) -> dict[str, Tensor]:
    """Hugging Face turns channel i with i + d/2. For most families, ggml turns 2i with 2i + 1."""
    result, attentions = dict(given), config.each(Attention)
    for name, tensor in given.items():
        layer, leaf = split_name(name)
        block = attentions[layer] if layer is not None else None
        if block and block.head_dim % 2 == 0 and leaf.startswith(("attn_q.", "attn_k.")):
            pairs = (2, block.head_dim // 2) if to_gguf else (block.head_dim // 2, 2)
            order = np.arange(tensor.shape[0]).reshape(-1, *pairs).swapaxes(1, 2).ravel()
            result[name] = tensors.take(tensor, order)
    return result


def read(
    fields: Fields, at: str, channels: int, stored: Mapping[str, Tensor], *, truncate: bool = True
) -> Rope:
    """`at` begins the keys. `truncate` is YaRN's, for a file that does not say."""

    def number(key: str, default: float) -> float:
        return fields.scale(f"{at}.{key}", default)

    def divisors(name: str) -> tuple[float, ...]:
        tensor = stored.get(name)
        is_usable = tensor and tensor.kind in FLOATS and tensor.shape == (channels // 2,)
        if not (tensor and is_usable and (tensor.values() > 0).all()):
            raise ValueError(f"the tensor {name} must be {channels // 2} positive floats")
        return tuple(tensor.values().astype(np.float64).tolist())

    for key, harmless in _NOT_IMPLEMENTED.items():
        fields.expect(f"{at}.scaling.{key}", *harmless)
    if (kind := fields.text(f"{at}.scaling.type", "linear")) not in _KINDS:
        names = ", ".join(_KINDS)
        raise ValueError(f"the RoPE kind {kind!r:.80} is not supported; these are: {names}")
    factor = 1.0 if kind == "none" else number("scaling.factor", number("scale_linear", 1.0))
    traits: dict[str, Any] = {"factor": factor, "magnitude": number("scaling.attn_factor", 1.0)}
    context = at + ".scaling.original_context_length"
    if fields.get(context) is None:
        context = at.replace(".rope", ".context_length")
    if kind == "yarn":
        turns = (number(f"scaling.yarn_beta_{x}", getattr(Yarn, x)) for x in ("fast", "slow"))
        truncate = fields.flag(f"{at}.scaling.yarn_truncate", truncate)
        traits["yarn"] = Yarn(fields.count(context), next(turns), next(turns), truncate)
        # Not `yarn_attn_factor`, which llama.cpp ignores, and its converter gives two meanings.
        traits["magnitude"] *= Yarn.magnitude(factor)
    if _DIVISORS in stored:
        traits["divisors"] = divisors(_DIVISORS)
    elif kind == "longrope" or _SHORT in stored or _LONG in stored:
        traits["divisors"] = divisors(_SHORT)
        traits["long"] = LongRope(fields.count(context), divisors(_LONG))
    return Rope(channels, fields.positive(f"{at}.freq_base", 10000.0), **traits)


def describe(rope: Rope) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys under "rope.", and the tensors."""
    scaling: dict[str, Any] = {"type": "linear", "factor": rope.factor} if rope.factor != 1 else {}
    divisors, usual = {_DIVISORS: rope.divisors} if rope.divisors else {}, 1.0
    if yarn := rope.yarn:
        usual = Yarn.magnitude(rope.factor)
        scaling = {
            "type": "yarn",
            "factor": rope.factor,
            "original_context_length": yarn.context,
            "yarn_beta_fast": yarn.fast,
            "yarn_beta_slow": yarn.slow,
            "yarn_truncate": yarn.truncate,
        }
    if rope.long:
        scaling = {"type": "longrope", "original_context_length": rope.long.context}
        divisors = {_SHORT: rope.divisors, _LONG: rope.long.divisors}
    if not math.isclose(rope.magnitude, usual):
        scaling["attn_factor"] = rope.magnitude / usual
    keys = {"dimension_count": rope.channels, "freq_base": rope.base}
    keys |= {f"scaling.{key}": value for key, value in scaling.items()}
    return keys, {
        name: tensors.computed((len(x),), np.array(x).copy) for name, x in divisors.items()
    }
