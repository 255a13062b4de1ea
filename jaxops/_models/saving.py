"""Writes a model, from memory or from its files, as a GGUF file or a folder."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxops._core.replacing import replacing
from jaxops._files import guard
from jaxops._files.conversion import converted
from jaxops._files.gguf import container, extras, multipart, token_ids, vocabulary
from jaxops._files.gguf.container import Container
from jaxops._files.tensors import Tensor, computed
from jaxops._models import families, quant_mixes
from jaxops._models.decoder import Config
from jaxops._models.disassembly import source_of
from jaxops._models.gguf import reader, rope
from jaxops._models.gguf.description import Description
from jaxops._models.huggingface import reader as huggingface
from jaxops._models.huggingface import writer
from jaxops._models.loading import files_of, locate
from jaxops._models.model import Model
from jaxops._models.parameters import Parameter
from jaxops._models.source import Source

_QUANTIZATION_VERSION = 2
_Choices = dict[str, quant_mixes.Choice]


@dataclasses.dataclass(frozen=True)
class Written:
    """The tensors of the new file, the type chosen for each matrix, and the bytes of the old."""

    tensors: dict[str, Tensor]
    choices: _Choices
    old_bytes: int


def save(model: Model, path: str | os.PathLike[str], *, quantize: str | None = None) -> None:
    """Writes a model with its tokenizer, chat template and end tokens. Any adapter is merged.

    Args:
        path: A file if it ends in ".gguf", where each matrix keeps its format. Otherwise a folder
            that transformers loads, where quantised or adapted matrices become float32. An earlier
            model there is replaced once the new one is whole, and a folder's other files stay.
        quantize: For a GGUF file, one of llama.cpp's mixes to pack the matrices in instead.

    Raises:
        FileExistsError: Something else than a model is in the way.
        ValueError: The format cannot describe this model.
    """
    if not isinstance(model, Model):
        raise TypeError(f"save: model must be a Model, got {type(model).__name__}")
    path = Path(os.path.expanduser(path))
    if path.suffix.lower() != ".gguf":
        if quantize is not None:
            raise ValueError(f"save: quantize needs a path that ends in .gguf, got {path}")
        return writer.write(path, source_of(model, keeps_formats=False))
    if path.is_file() and not container.may_be_at(path):
        raise FileExistsError(f"{path} exists, and is not a GGUF file")
    if len(multipart.names(path.name)) > 1:
        raise ValueError(f"save: {path.name} is the name of a part, and a model is saved whole")
    mix = None if quantize is None else quant_mixes.find(quantize)
    source = source_of(model, keeps_formats=mix is None)
    mix, choices = quant_mixes.as_held(source) if mix is None else (mix, None)
    with replacing(path) as file:
        new, _ = _in_mix(source.config, _described(source, path.stem, None), mix, choices)
        kept = extras.kept_from(path, new.metadata)
        container.write(file, Container(kept | new.metadata, new.tensors), lambda fraction: None)


def save_gguf(
    source: str | os.PathLike[str],
    path: Path,
    quantize: str,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Written:
    """Converts anything that `load` takes. `path` appears, or changes, only once it is whole."""
    mix = quant_mixes.find(quantize)
    with replacing(path) as file:
        origin = locate(source)
        if path.exists() and any(map(path.samefile, _belongings(origin))):
            raise ValueError(f"{path} is the model itself; write to another file")
        with guard.guarded(files_of(origin)):
            config, old = _as_gguf(origin, name=Path(source).name)
            new, choices = _in_mix(config, old, mix)
            container.write(file, new, progress)
    return Written(new.tensors, choices, sum(tensor.nbytes for tensor in old.tensors.values()))


def _belongings(model: Path) -> list[Path]:
    if model.is_dir():
        return [file for file in model.iterdir() if file.suffix != ".gguf" and file.exists()]
    return [file for file in multipart.files(model) if file.exists()]


def _as_gguf(path: Path, name: str) -> tuple[Config, Container]:
    """The tensors hold their global scales, which are not yet listed beside them."""
    if not path.is_dir():
        stored = multipart.read(path)
        config, tensors = reader.checked(stored, stored.fields(path.name))
        return config, Container(stored.metadata, tensors)
    source = huggingface.read(path)
    return source.config, _described(source, name, path)


def _described(source: Source, name: str, folder: Path | None) -> Container:
    config, tokenizer = source.config, source.read_tokenizer()
    tensors = {x.name: _folded(x, source.tensors[x.name]) for x in config.parameters()}
    family = families.of_model_type(config.model_type)
    if family.reorders_heads:
        tensors = rope.reordered(config, tensors, to_gguf=True)
    file = Description(config, tensors, [*vars(type(family)).get("architectures", ()), ""][0])
    family.to_gguf(file)
    metadata = file.metadata()
    if not family.has_rope_tensors and file.tensors.keys() & set(rope.TENSORS):
        file.refuse("the RoPE kind 'llama3', 'longrope' or 'proportional'")
    described = Container(metadata, file.tensors)
    file.check_reading(reader.checked(described, described.fields(name))[0])
    metadata |= vocabulary.describe(tokenizer, config.vocab_size, name)
    singled_out = config.end_tokens, config.suppressed_tokens, config.vocab_size
    metadata |= token_ids.describe_rules(*singled_out, Container(metadata, {}).fields(name))
    return Container(metadata | extras.describe(folder, tokenizer), file.tensors)


def _folded(parameter: Parameter, tensor: Tensor) -> Tensor:
    if not (fold := parameter.fold):
        return tensor
    return computed(tensor.shape, lambda: fold.apply(np, tensor.values().astype(np.float32)))


def _in_mix(
    config: Config, old: Container, mix: quant_mixes.Mix, choices: _Choices | None = None
) -> tuple[Container, _Choices]:
    """A matrix that has no choice stays as it is, as do those of a draft layer."""
    choices = quant_mixes.plan(mix, config) if choices is None else choices
    if mix.base == "nvfp4" and not families.of_model_type(config.model_type).has_old_nvfp4:
        warnings.warn(
            "this file needs a recent llama.cpp: b9222 ignores NVFP4's global scales in "
            f"{config.model_type} models, and gives wrong results",
            stacklevel=1,
        )
    tensors, small = {}, {x.name for x in config.parameters() if x.kind != "matrix"}
    for name, tensor in quant_mixes.apply(choices, old.tensors).items():
        is_small = name in small or len(tensor.shape) == 1
        tensors[name] = converted(name, tensor, "f32") if is_small else tensor
        if scale := tensors[name].scale:
            tensors[reader.scale_name(name)] = converted(name, scale, "f32")
    labels = {
        "general.file_type": np.uint32(mix.file_type),
        "general.quantization_version": np.uint32(_QUANTIZATION_VERSION),
    }
    return Container(old.metadata | labels, tensors), choices
