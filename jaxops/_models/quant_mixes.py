"""llama.cpp's mixes: which type each matrix of a model gets under a name such as Q4_K_M."""

import collections
import dataclasses
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from jaxops._files.conversion import converted
from jaxops._files.tensors import FLOATS, Tensor, block_size
from jaxops._models import families
from jaxops._models.blocks import MLP, Attention, Block, DeltaNet, Experts
from jaxops._models.decoder import Config
from jaxops._models.parameters import split_name
from jaxops._models.source import Source


@dataclasses.dataclass(frozen=True)
class Mix:
    name: str
    base: str  # The type of most matrices.
    file_type: int  # What a GGUF file is labelled with.


MIXES = {
    name: Mix(name, base, file_type)
    for name, base, file_type in [
        ("f32", "f32", 0),
        ("f16", "f16", 1),
        ("bf16", "bf16", 32),
        ("q8_0", "q8_0", 7),
        ("q6_k", "q6_k", 18),
        ("q5_1", "q5_1", 9),
        ("q5_k_m", "q5_k", 17),
        ("q5_k_s", "q5_k", 16),
        ("q5_0", "q5_0", 8),
        ("q4_1", "q4_1", 3),
        ("q4_k_m", "q4_k", 15),
        ("q4_k_s", "q4_k", 14),
        ("q4_0", "q4_0", 2),
        ("iq4_nl", "iq4_nl", 25),
        ("iq4_xs", "iq4_xs", 30),
        ("nvfp4", "nvfp4", 39),
        ("mxfp4", "mxfp4", 38),
        ("mxfp4_moe", "mxfp4", 38),
        ("q3_k_l", "q3_k", 13),
        ("q3_k_m", "q3_k", 12),
        ("q3_k_s", "q3_k", 11),
        ("q2_k", "q2_k", 10),
    ]
}
_KEPT = "per_layer_model_proj.weight"  # The one matrix that llama.cpp leaves as it is.
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
# For rows that are no whole number of a type's blocks. After these comes F16.
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
    "nvfp4": "iq4_nl",
}


def find(name: str) -> Mix:
    key = name.lower() if isinstance(name, str) else None
    if key not in MIXES and key not in _ALIASES:
        raise ValueError(f"quantize must be one of {', '.join(MIXES)}; got {name!r}")
    return MIXES[_ALIASES.get(key, key)]


class Choice(NamedTuple):
    wanted: str
    kind: str  # Another one where the rows do not divide into the blocks of `wanted`.


def plan(mix: Mix, config: Config) -> dict[str, Choice]:
    """The type of each matrix. Norms, biases, routers and Mamba's small tensors are not listed."""
    choices = {}
    for parameter in config.parameters():
        if parameter.kind == "matrix" and parameter.name != _KEPT:
            kind = wanted = _wanted(mix, config, parameter.name)
            while parameter.shape[-1] % block_size(kind):
                kind = _FALLBACKS.get(kind, "f16")
            choices[parameter.name] = Choice(wanted, kind)
    return choices


def as_held(source: Source) -> tuple[Mix, dict[str, Choice]]:
    """The mix of most of its weights, and other types where llama.cpp cannot take NVFP4."""
    sizes = collections.Counter[str]()
    for tensor in source.tensors.values():
        sizes[tensor.kind] += tensor.rows * tensor.width
    mixes = (mix for kind, _ in sizes.most_common() for mix in MIXES.values() if mix.base == kind)
    choices = plan(MIXES["nvfp4"], source.config).items()
    return next(mixes, MIXES["f32"]), {
        k: x for k, x in choices if source.tensors[k].kind == "nvfp4"
    }


def apply(choices: Mapping[str, Choice], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    changed = [
        (tensors[name], x.kind) for name, x in choices.items() if x.kind != tensors[name].kind
    ]
    if any(tensor.kind not in FLOATS and kind not in FLOATS for tensor, kind in changed):
        warnings.warn(
            "the model is quantised already, so it loses more than the original would", stacklevel=1
        )
    dense = [name for name, x in choices.items() if x.kind in FLOATS and x.wanted not in FLOATS]
    for width in sorted({tensors[name].width for name in dense}):
        warnings.warn(
            f"matrices with rows of {width} stay unquantised: blocks need a multiple of 32",
            stacklevel=1,
        )
    return {
        name: converted(name, tensor, choices[name].kind) if name in choices else tensor
        for name, tensor in tensors.items()
    }


def _wanted(mix: Mix, config: Config, name: str) -> str:
    layer, leaf = split_name(name)
    if mix.base in FLOATS:
        return mix.base
    if mix.name == "mxfp4_moe":
        return "mxfp4" if "_exps" in leaf else "q8_0"
    if leaf.endswith("token_embd.weight") if config.tied else leaf == "output.weight":
        return "q8_0" if mix.base == "q8_0" else "q6_k"
    if mix.base == "nvfp4" and (layer is None or "_exps" in leaf):
        return "iq4_nl"  # llama.cpp would not apply the global scale of these.
    if layer is None:
        return mix.base
    experts, is_values = config.first(Experts), leaf in ("attn_v.weight", "attn_qkv.weight")
    if experts and experts.router.count == 8:
        if is_values or leaf == "attn_k.weight":
            return "q8_0"
        if leaf == "attn_output.weight":
            is_raised = mix.base in ("q2_k", "q3_k", "q4_k", "iq4_nl", "iq4_xs")
            return "q5_k" if is_raised and mix.name != "q3_k_l" else mix.base
    if is_values:
        return _values(mix, config, layer)
    if leaf == "attn_output.weight":
        return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(mix.name, mix.base)
    if leaf.startswith("ffn_down"):
        # Without experts, llama.cpp counts MLPs where it means layers.
        index = layer if experts else sum(map(bool, config.each(MLP)[:layer]))
        return _down(mix, index, len(config.layers))
    return mix.base


def _is_favoured(index: int, count: int) -> bool:
    """The first and the last eighth of the layers, and every third one between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _values(mix: Mix, config: Config, layer: int) -> str:
    def has_values(block: Block) -> bool:
        if isinstance(block, Attention):
            return not block.keys_are_values and block.sharing != "borrows"
        return isinstance(block, DeltaNet)

    attends = [any(map(has_values, blocks)) for blocks in config.layers]
    index, first = sum(attends[:layer]), config.each(Attention)[0]
    # llama.cpp looks at the first layer alone. Only beside DeltaNet does each count as attention.
    first = config.first(Attention) if config.first(DeltaNet) else first
    grouping = first.heads // first.kv_heads if first else 0
    kind = mix.base
    match mix.name:
        case "q2_k":
            kind = "q4_k" if grouping >= 4 else "q3_k"
        case "q3_k_m":
            kind = "q5_k" if index < 2 else "q4_k"
        case "q3_k_l":
            kind = "q5_k"
        case "iq4_nl" | "iq4_xs" if grouping >= 4:
            kind = "q5_k"
        case "q4_k_s" if index < 4:
            kind = "q5_k"
        case "q4_k_m" | "q5_k_m" if _is_favoured(index, sum(attends)):
            kind = "q6_k"
    is_70b = families.of_model_type(config.model_type).is_70b(len(attends), grouping)
    return "q5_k" if is_70b and kind in ("q3_k", "q4_k") else kind


def _down(mix: Mix, layer: int, layers: int) -> str:
    match mix.name:
        case "q2_k":
            return "q3_k"
        case "q3_k_m":
            return "q5_k" if layer < layers // 16 else "q4_k"
        case "q3_k_l":
            return "q5_k"
        case "iq4_nl" | "iq4_xs" | "q4_k_s" if layer < layers // 8:
            return "q5_k"
        case "q4_k_m" | "q5_k_m" if _is_favoured(layer, layers):
            return "q6_k"
    return mix.base
