"""What Hugging Face calls a model's tensors."""

from jaxops._models.families import Family
from jaxops._models.parameters import Parameter, split_name

# The parts for images and sound, and layers that only draft tokens.
NOT_TEXT = (
    r"^(model\.)?(mtp\.|visual\.|vision_|audio_|multi_modal_projector\.|embed_(vision|audio)\.)"
)


def spellings(family: Family, parameter: Parameter) -> list[str]:
    layer, leaf = split_name(parameter.name)
    stem, _, suffix = leaf.rpartition(".")
    names = family.names.get(leaf) or family.names.get(stem, "")
    prefixes = [""] if layer is None else [f"{x}.{layer}." for x in family.layers.split()]
    return [prefix + x.replace("*", suffix) for prefix in prefixes for x in names.split()]


def with_prefixes(names: list[str]) -> list[str]:
    """Beside the parts for images or sound, the text's have one of two more."""
    return [
        name
        for x in names
        for name in (x, f"language_model.{x}", x.replace("model.", "model.language_model.", 1))
    ]


def as_held(family: Family, whole: Parameter) -> list[tuple[Parameter, list[str]]]:
    """The whole or its parts, as transformers holds them, with their spellings."""

    def stacked(parameter: Parameter) -> list[str]:
        return [name for name in spellings(family, parameter) if "{}" not in name]

    return [(x, stacked(x)) for x in (whole.pieces if stacked(whole.pieces[0]) else [whole])]
