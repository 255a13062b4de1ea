"""Reads models in Hugging Face's layout: JSON settings beside safetensors files."""

from pathlib import Path

from jaxops._models.huggingface import config, tokenizer, weights
from jaxops._models.huggingface.checkpoint import Checkpoint
from jaxops._models.source import Source


def read(folder: Path) -> Source:
    architecture = config.read(folder)
    tensors = weights.find(architecture, Checkpoint(folder))
    return Source(architecture, tensors, tokenizer.read(folder))
