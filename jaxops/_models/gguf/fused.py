"""The tensors that llama.cpp's converter stacks into one, if it is asked to."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxops._files import tensors
from jaxops._files.tensors import Tensor
from jaxops._models.source import Shape

_PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),  # --fuse-qkv
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),  # --fuse-gate-up-exps
}


class Fusion(NamedTuple):
    name: str
    parts: list[str]

    def shape(self, shapes: Mapping[str, Shape]) -> Shape:
        first = shapes[self.parts[0]]
        return (*first[:-2], sum(self._heights(shapes)), *first[1:][-1:])

    def cut(self, whole: Tensor, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
        heights = self._heights(shapes)
        runs = np.split(np.arange(sum(heights)), np.cumsum(heights[:-1]))
        return {part: tensors.take(whole, run) for part, run in zip(self.parts, runs, strict=True)}

    def _heights(self, shapes: Mapping[str, Shape]) -> list[int]:
        """The rows of each matrix, or the length of each bias."""
        return [shapes[part][-2:][0] for part in self.parts]


def starting_at(name: str, stored: Collection[str]) -> Fusion | None:
    """The stored fusion that has this tensor as its first part."""
    for whole, parts in _PARTS.items():
        layer, found, suffix = name.partition(f".{parts[0]}.")
        if found and f"{layer}.{whole}.{suffix}" in stored:
            return Fusion(f"{layer}.{whole}.{suffix}", [f"{layer}.{x}.{suffix}" for x in parts])
    return None
