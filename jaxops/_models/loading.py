"""Finds a model's files, and has them read."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from jax.sharding import Mesh

from jaxops._files import guard
from jaxops._files.gguf import multipart
from jaxops._files.huggingface import layout
from jaxops._models import assembly, parallel, quant_mixes
from jaxops._models.gguf import reader as gguf
from jaxops._models.huggingface import reader as huggingface
from jaxops._models.model import Model

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)  # It names a file in the cache.


def load(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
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
    if mesh is not None:
        parallel.check_mesh(mesh)
    path = locate(source, revision)
    with guard.guarded(files_of(path)):
        stored = huggingface.read(path) if path.is_dir() else gguf.read(path)
        if mix:
            tensors = quant_mixes.apply(quant_mixes.plan(mix, stored.config), stored.tensors)
            stored = dataclasses.replace(stored, tensors=tensors)
        return assembly.assemble(stored, mesh, progress)


def files_of(model: Path) -> Iterable[Path]:
    return layout.files(model) if model.is_dir() else multipart.files(model)


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder or the file that `source` names, downloaded if need be."""
    path = Path(os.path.expanduser(source))
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise ValueError(f"revision must name a branch, a tag or a commit; got {revision!r:.80}")
    if path.exists():
        if revision:
            raise ValueError(f"{source} is on this machine, so it has no revision {revision!r:.80}")
        return path
    if path.suffix == ".gguf":
        raise FileNotFoundError(f"{source} does not exist")
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not match:
        raise FileNotFoundError(f"{source} is neither a folder nor a hub id such as owner/name")
    from jaxops._files import hub  # Slow to import, and local files do not need it.

    return hub.download(match[1], match[2], revision or "main", check=huggingface.read_config)
