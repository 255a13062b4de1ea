"""Finds a model's files, and has them read."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from jaxops._models.huggingface import config, tokenizer
from jaxops._models.huggingface.checkpoint import Checkpoint
from jaxops._models.huggingface.weights import Builder
from jaxops._models.model import Model
from jaxops._models.storage import Loader

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def load(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Model:
    """Loads a llama, mistral, qwen2, qwen3, granite, granitemoehybrid or mamba2 model.

    Args:
        source: A folder with `config.json` and safetensors files, or the id of one on the
            Hugging Face hub. Without a `tokenizer.json`, the model takes only token ids.
        quantize: "q8_0" or "q4_0", the format to pack the matrices in as they are read. The
            output head stays at Q8_0. By default, weights keep the file's dtype.
        progress: Is told, from time to time, what fraction of the weights has been read.

    Raises:
        FileNotFoundError: The model, or a file of it, is missing.
        ValueError: It is damaged or not supported, or the format is unknown.
    """
    # Made first, so that a wrong format is refused before any download.
    loader = Loader(quantize, on_read=lambda done: progress(done / total))
    folder = _folder(source)
    architecture, checkpoint = config.read(folder), Checkpoint(folder)
    total = checkpoint.nbytes
    model = Builder(architecture, checkpoint, loader).model(tokenizer.read(folder))
    progress(1.0)
    return model


def _folder(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{path} is a file; a model is a folder with config.json and safetensors")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise FileNotFoundError(f"{source} is neither a folder nor a hub id such as owner/name")
    from jaxops._models.huggingface import hub  # Slow to import, and a folder does not need it.

    return hub.download(source)
