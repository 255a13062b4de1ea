"""Makes a model's source of what a GGUF file holds."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from jaxops._files.fields import Fields
from jaxops._files.gguf import multipart, tokenizer
from jaxops._files.gguf.container import Container
from jaxops._files.tensors import FLOATS, Tensor
from jaxops._models import source
from jaxops._models.config import Config
from jaxops._models.gguf import config, fused, rotary
from jaxops._models.source import Shape, Source


def read(path: Path) -> Source:
    container = multipart.read(path)
    fields = container.fields(path.name)
    architecture, tensors = checked(container, fields)
    tensors.pop(rotary.DIVISORS, None)
    tensors = rotary.reordered(architecture, tensors, to_gguf=False)
    return Source(architecture, tensors, tokenizer.read(fields))


def checked(container: Container, fields: Fields) -> tuple[Config, dict[str, Tensor]]:
    """The config, and the tensors that fit it, with their global scales attached."""
    architecture = config.read(fields, container.tensors)
    return architecture, _tensors(architecture, container.tensors, fields.origin)


def _tensors(config: Config, stored: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    # Activations are not quantised to NVFP4, so their scales are not needed.
    left = {name: x for name, x in stored.items() if not name.endswith(".input_scale")}
    tensors = {rotary.DIVISORS: left.pop(rotary.DIVISORS)} if rotary.DIVISORS in left else {}

    def take(name: str, shape: Shape) -> Tensor:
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
        scale = left.pop(scale_name(name), None) if tensor.kind == "nvfp4" else None
        if scale and (scale.kind not in FLOATS or scale.shape not in ((1,), shape[:-2])):
            raise ValueError(f"the tensor {scale_name(name)} must be one float for each matrix")
        return dataclasses.replace(tensor, shape=shape, scale=scale)

    shapes = dict(source.shapes(config))
    parts: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        if fusion := fused.starting_at(name, left):
            parts |= fusion.cut(take(fusion.name, fusion.shape(shapes)), shapes)
        tensors[name] = parts[name] if name in parts else take(name, shape)
    if left:  # The model would run without it, and be wrong.
        raise ValueError(f"{origin} has the tensor {min(left)!r:.80}, which is not supported")
    return tensors


def scale_name(matrix: str) -> str:
    return matrix.removesuffix(".weight") + ".scale"
