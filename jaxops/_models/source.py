"""A model as any reader hands it over."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxops._files import tensors
from jaxops._files.tensors import Tensor
from jaxops._models.decoder import Config
from jaxops._models.parameters import Parameter
from jaxops._text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Source:
    """`tensors` are those of `config.parameters()`, with GGUF's names and shapes.

    The rows of queries and keys are in Hugging Face's order, and no `fold` is applied.
    """

    config: Config
    tensors: dict[str, Tensor]
    read_tokenizer: Callable[[], Tokenizer | None]  # Slow the first time, so other work may start.


def find_tensors(
    config: Config, find: Callable[[Parameter], Tensor], is_whole: Callable[[Parameter], bool]
) -> dict[str, Tensor]:
    """Finds each declared tensor in a file, which may store several as the whole that they form."""
    found: dict[str, Tensor] = {}
    for whole in jax.tree.leaves(config.declared):
        if not (whole.parts and is_whole(whole)):
            found |= {piece.name: find(piece) for piece in whole.pieces}
            continue
        stacked, first = find(whole), 0
        for part in whole.parts:
            take, axis = (tensors.take, -2) if part.kind == "matrix" else (tensors.take_columns, -1)
            height = part.shape[axis]
            found[part.name] = take(stacked, np.arange(first, first + height))
            first += height
    return found
