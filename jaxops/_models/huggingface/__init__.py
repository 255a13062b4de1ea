"""Reads models in Hugging Face's layout: JSON settings beside safetensors files."""

import dataclasses
import warnings
from pathlib import Path

from jaxops._files.huggingface import generation, tokenizer
from jaxops._files.huggingface.checkpoint import Checkpoint
from jaxops._models.huggingface import config, weights
from jaxops._models.source import Source

# RoPE's table follows from the config, and activations and caches are not quantised with these.
_NOT_NEEDED = ("inv_freq", "input_scale", "input_global_scale", "k_scale", "v_scale")


def read(folder: Path) -> Source:
    architecture, checkpoint = config.read(folder), Checkpoint(folder)
    if architecture.tied and weights.has_own_head(architecture, checkpoint):
        architecture = dataclasses.replace(architecture, tied=False)
    tensors = weights.find(architecture, checkpoint)
    if unused := [name for name in checkpoint.unused if not name.endswith(_NOT_NEEDED)]:
        warnings.warn(
            f"config.json has no place for {len(unused)} of the tensors, such as "
            f"{min(unused)!r:.80}; the model runs without them",
            stacklevel=1,
        )
    if vocabulary := tokenizer.read(folder):
        ends = [*architecture.end_tokens, *generation.spelled_ends(folder, vocabulary)]
        architecture = dataclasses.replace(architecture, end_tokens=tuple(dict.fromkeys(ends)))
    return Source(architecture, tensors, vocabulary)
