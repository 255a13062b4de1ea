"""Writes a model's source as a folder that transformers loads."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops._files.conversion import decoded
from jaxops._files.fields import Fields
from jaxops._files.huggingface import layout, tokenizer, writing
from jaxops._files.huggingface.checkpoint import Checkpoint
from jaxops._files.tensors import FLOATS
from jaxops._models import families
from jaxops._models.decoder import Config
from jaxops._models.differences import differences
from jaxops._models.huggingface import names, reader
from jaxops._models.huggingface.description import JsonDescription
from jaxops._models.parameters import Parameter
from jaxops._models.source import Source
from jaxops._text.tokenizer import Tokenizer


def write(folder: Path, source: Source) -> None:
    """Quantised matrices become float32, which holds their values exactly."""
    config, vocabulary = source.config, source.read_tokenizer()
    family = families.in_transformers(config)
    ids: dict[str, Any] = {"eos_token_id": [*config.end_tokens] or None}
    for name in "bos_token", "pad_token":
        ids[f"{name}_id"] = vocabulary and tokenizer.id_of(vocabulary, name)
    tensors = dict(_tensors(family, source))
    dtypes = {x.dtype.name for x in tensors.values() if len(x.shape) == 2}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    # transformers never trains the row of its `pad_token_id`, and needs it to exist.
    settings = _described(family, config) | ids | {"pad_token_id": None, "dtype": dtype}
    rules = ids | {"suppress_tokens": [*config.suppressed_tokens] or None}

    if (folder / layout.ADAPTER_SETTINGS).exists():
        raise FileExistsError(f"{folder} holds an adapter; save the model to another folder")
    _check_only_text(folder)
    old = layout.own_files(folder)
    # A model holds less than these files say, such as further templates and suggested sampling.
    if stays := vocabulary and _has_tokenizer(folder, vocabulary):
        old = [name for name in old if not layout.is_of_tokenizer(name)]
        rules = {**Fields.read(folder / "generation_config.json", optional=True).values, **rules}
    with writing.replacing_files(folder, "config.json", old) as new:
        writing.safetensors(new / layout.SINGLE, tensors)
        writing.settings(new / "config.json", settings)
        writing.settings(new / "generation_config.json", rules)
        if vocabulary and not stays:
            tokenizer.write(new, vocabulary)


def _check_only_text(folder: Path) -> None:
    try:
        earlier = Checkpoint(folder).unused
    except (OSError, ValueError):  # There is no whole model to lose.
        return
    if lost := [name for name in earlier if re.search(names.NOT_TEXT, name)]:
        raise FileExistsError(
            f"{folder} holds more than a model's text, such as {min(lost)!r:.200}, which would be "
            "lost; save the model to another folder"
        )


def _has_tokenizer(folder: Path, vocabulary: Tokenizer) -> bool:
    try:
        return (folder / "config.json").is_file() and tokenizer.read(folder) == vocabulary
    except ValueError:
        return False


def _described(family: families.Family, config: Config) -> dict[str, Any]:
    file = JsonDescription(config)
    file.keys |= {"model_type": family.model_types[0], "architectures": [family.class_name]}
    file.keys["hidden_act"] = family.activations[0]
    family.to_json(file)
    read, _ = reader.config_of(Fields(file.keys, "this model's config.json"))
    for difference in differences("", config, read):
        raise ValueError(f"transformers cannot run a model of this family with {difference}")
    return file.keys


def _tensors(family: families.Family, source: Source) -> Iterator[tuple[str, writing.Lazy]]:
    for whole in jax.tree.leaves(source.config.declared):
        for parameter, (name, *_) in names.as_held(family, whole):
            kinds = {source.tensors[piece.name].kind for piece in parameter.pieces}
            dtype = FLOATS.get(kinds.pop() if len(kinds) == 1 else "", FLOATS["f32"])
            shape = parameter.shape
            if family.transposes_experts and len(shape) == 3:
                shape = shape[0], shape[2], shape[1]
            shape = (shape[0], 1, shape[1]) if parameter.is_filter else shape
            values = functools.partial(_values, family, source, parameter, dtype)
            yield name, writing.Lazy(shape, dtype, values)


def _values(family: families.Family, source: Source, parameter: Parameter, dtype: Any) -> Any:
    def of_piece(piece: Parameter) -> np.ndarray:
        tensor = source.tensors[piece.name]
        values = np.empty((tensor.rows, tensor.width), dtype)
        for rows in tensor.chunks():
            values[rows.start : rows.stop] = decoded(tensor, rows)
        return values.reshape(piece.shape)

    first, *others = map(of_piece, parameter.pieces)
    axis = -2 if parameter.kind == "matrix" else -1
    values = np.concatenate([first, *others], axis) if others else first
    if order := family.order(source.config, parameter):
        values = values.take(np.argsort(order[1]), order[0])
    return values.mT if family.transposes_experts and values.ndim == 3 else values
