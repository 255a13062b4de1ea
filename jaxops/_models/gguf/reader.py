"""Makes a model's source of what a GGUF file holds."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxops._files.conversion import converted
from jaxops._files.fields import Fields
from jaxops._files.gguf import multipart, tokenizer
from jaxops._files.gguf.container import Container
from jaxops._files.tensors import FLOATS, Tensor, computed
from jaxops._models import families
from jaxops._models.decoder import Config
from jaxops._models.gguf import rope
from jaxops._models.gguf.keys import GgufKeys
from jaxops._models.parameters import Parameter
from jaxops._models.source import Source, find_tensors


def read(path: Path) -> Source:
    container = multipart.read(path)
    fields = container.fields(path.name)
    config, tensors = checked(container, fields)
    tensors = {x.name: _unfolded(x, tensors[x.name]) for x in config.parameters()}
    if families.of_model_type(config.model_type).reorders_heads:
        tensors = rope.reordered(config, tensors, to_gguf=False)
    return Source(config, tensors, functools.cache(lambda: tokenizer.read(fields)))


def _unfolded(parameter: Parameter, tensor: Tensor) -> Tensor:
    def undone() -> np.ndarray:
        assert parameter.fold
        stored = converted(parameter.name, tensor, "f32").values()
        with np.errstate(divide="ignore", invalid="ignore"):
            values = parameter.fold.undo(stored)
        if (strays := stored[np.isnan(values)]).size:
            raise ValueError(f"the tensor {parameter.name} cannot hold {strays[0]:g}")
        return values

    return computed(tensor.shape, undone) if parameter.fold else tensor


def checked(container: Container, fields: Fields) -> tuple[Config, dict[str, Tensor]]:
    """The config, and the file's tensors once they fit it, with their global scales attached."""
    family = families.of_architecture(fields.text("general.architecture"))
    keys = GgufKeys(fields, container.tensors, family.model_types[0])
    for key, harmless in family.gguf_limits.items():
        fields.expect(keys.key(key), *harmless)
    if rotation := next((key for key in fields.values if key.startswith("prism.hadamard.")), None):
        raise ValueError(f"weights that are rotated, as {rotation!r:.80} says, are not supported")
    config = family.from_gguf(keys)
    return config, _tensors(family, config, keys, container.tensors)


def _tensors(
    family: families.Family, config: Config, keys: GgufKeys, stored: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    # Activations are not quantised to NVFP4, so their scales are not needed.
    left = {name: x for name, x in stored.items() if not name.endswith(".input_scale")}
    others = {name: left.pop(name) for name in rope.TENSORS if name in left}
    declared = {parameter.name for parameter in config.parameters()}
    origin, all_layers = keys.fields.origin, keys.count("block_count")

    def is_spare(name: str) -> bool:
        layer = re.match(r"blk\.(\d{1,9})\.", name)
        is_draft = layer and len(config.layers) <= int(layer[1]) < all_layers
        return bool(is_draft or re.search(family.spare, name))

    def take(parameter: Parameter) -> Tensor:
        name, shape = parameter.name, parameter.gguf_shape or parameter.shape
        if name not in left:
            raise ValueError(f"the tensor {name} is missing from {origin}")
        tensor = left.pop(name)
        # ggml's tools drop or keep leading axes of 1 as they please.
        if (*[1] * (len(shape) - len(tensor.shape)), *tensor.shape) != shape:
            raise ValueError(
                f"the tensor {name} is {list(tensor.shape)}, but the metadata of {origin} "
                f"implies {list(shape)}"
            )
        if len(shape) == 1 and tensor.kind not in FLOATS:
            raise ValueError(f"the tensor {name} is {tensor.kind.upper()}; a vector must be floats")
        has_scale = tensor.kind == "nvfp4" and scale_name(name) not in declared
        scale = left.pop(scale_name(name), None) if has_scale else None
        if scale and (scale.kind not in FLOATS or scale.shape not in ((1,), shape[:-2])):
            raise ValueError(f"the tensor {scale_name(name)} must be one float for each matrix")
        return dataclasses.replace(tensor, shape=shape, scale=scale)

    # llama.cpp's converter stacks some tensors, if it is asked to.
    tensors = find_tensors(config, take, lambda whole: whole.name in left)
    if unknown := [name for name in left if not is_spare(name)]:  # The model would be wrong.
        raise ValueError(f"{origin} has the tensor {min(unknown)!r:.80}, which is not supported")
    return others | tensors | left


def scale_name(matrix: str) -> str:
    return matrix.removesuffix(".weight") + ".scale"
