"""Finds a model's files, and has them read."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxops._files import guard, locating
from jaxops._files.conversion import converted
from jaxops._files.gguf import multipart
from jaxops._files.huggingface import layout
from jaxops._files.tensors import FLOATS
from jaxops._models import assembly, parallel, quant_mixes
from jaxops._models.adapters.lora import LoRA
from jaxops._models.adapters.lora import read as read_adapter
from jaxops._models.gguf import reader as gguf
from jaxops._models.huggingface import reader as huggingface
from jaxops._models.model import Model


def load(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    dtype: DTypeLike | None = None,
    lora: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Model:
    """Loads a language model. The error for another architecture lists those that it takes.

    Args:
        source: A GGUF file, a folder with `config.json` and safetensors files (NVFP4 ones too),
            or the id of either on the Hugging Face hub, where "owner/name:Q4_K_M" picks one of
            several GGUF files. Without a tokenizer, the model takes only token ids.
        quantize: One of llama.cpp's mixes, such as "q8_0" or "q4_k_m", to pack the matrices in
            as they are read. By default, each tensor keeps the type that it has in the file.
        dtype: float32, bfloat16 or float16, for every tensor that is not quantised. To train a
            model whole, take float32: in 16 bits, small steps are lost.
        lora: The folder or hub id of an adapter in PEFT's files, which the model comes with.
        mesh: Splits batches over its axis "data", and heads, MLP columns and experts over its
            axis "model". Each device holds only its shard.
        revision: For a hub id, the branch, tag or commit to load; by default the latest of main.
        progress: Is told, from time to time, what fraction of the weights has been read.

    Raises:
        FileNotFoundError: The model, or a file of it, is missing.
        ValueError: It is damaged or not supported, a file of it changes while it is read, the mix
            is unknown, or the mesh does not divide it.
    """
    mix = None if quantize is None else quant_mixes.find(quantize)
    kind = None if dtype is None else _kind_of(dtype)
    if mesh is not None:
        parallel.check_mesh(mesh)
    if isinstance(lora, LoRA):
        raise TypeError("load: lora names an adapter's files; give a LoRA to `model.with_adapter`")
    folder = None if lora is None else locating.adapter(lora)
    path = locate(source, revision)
    with guard.guarded(files_of(path)):
        stored = huggingface.read(path) if path.is_dir() else gguf.read(path)
        config, tensors = stored.config, stored.tensors
        adapters = () if folder is None else (read_adapter(folder, config),)
        if mix:
            tensors = quant_mixes.apply(quant_mixes.plan(mix, config), tensors)
        if kind:
            tensors |= {k: converted(k, x, kind) for k, x in tensors.items() if x.kind in FLOATS}
        stored, small = dataclasses.replace(stored, tensors=tensors), FLOATS[kind] if kind else None
        weights = assembly.assemble(stored, config.declared, mesh, small, progress)
        return Model(weights, config, stored.read_tokenizer(), mesh, adapters)


def _kind_of(dtype: DTypeLike) -> str:
    for kind, known in FLOATS.items():
        if known == dtype:
            return kind
    raise ValueError(f"dtype must be float32, bfloat16 or float16, got {dtype!r:.80}")


def files_of(model: Path) -> Iterable[Path]:
    return layout.files(model) if model.is_dir() else multipart.files(model)


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder or the file that `source` names, downloaded if need be."""
    return locating.model(source, revision, check=huggingface.read_config)
