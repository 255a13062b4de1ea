"""How a block declares its tensors. Reading, checking, quantising and sharding follow from this."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Fold:
    """A function of what is trained, whose value a block takes and a GGUF file stores.

    Attributes:
        apply: Takes `numpy` or `jax.numpy`, and the trained values.
    """

    apply: Callable[[Any, Any], Any]
    undo: Callable[[np.ndarray], np.ndarray]


MINUS_EXP = Fold(lambda library, x: -library.exp(x), lambda x: np.log(-x))
ONE_PLUS = Fold(lambda library, x: 1 + x, lambda x: x - 1)


@dataclasses.dataclass(frozen=True)
class Split:
    """A dimension that devices share out: `count` units, such as heads, of `size` entries each.

    Attributes:
        units: What errors call them.
        is_divisible: Whether several devices may divide one unit.
    """

    count: int
    size: int
    units: str
    is_divisible: bool = False


# A tuple is several runs, one after another, each of which is shared out by itself.
Dimension = int | Split | tuple[int | Split, ...]


def runs(dimension: Dimension) -> tuple[int | Split, ...]:
    return dimension if isinstance(dimension, tuple) else (dimension,)


def length(dimension: Dimension) -> int:
    return sum(run if isinstance(run, int) else run.count * run.size for run in runs(dimension))


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A tensor that has not been read yet.

    Attributes:
        name: GGUF's. A family says what Hugging Face calls it.
        kind: A "matrix" may be quantised, "floats" keep their type, and "float32" is widened.
        parts: The tensors that it stacks, one below the other. A file has these, or the whole.
            A matrix with parts is read as a tuple: one array for each run of the same type.
        stays_apart: Whether such a matrix is read as one array for each part instead.
        fold: Gives the block's value from the model's leaf, where they differ.
        gguf_shape: Its shape in GGUF, where that differs.
    """

    name: str
    dims: tuple[Dimension, ...]
    kind: Literal["matrix", "floats", "float32"] = "floats"
    parts: tuple["Parameter", ...] = ()
    gguf_shape: Shape | None = None
    stays_apart: bool = False
    fold: Fold | None = None

    @property
    def shape(self) -> Shape:
        return tuple(map(length, self.dims))

    @property
    def pieces(self) -> tuple["Parameter", ...]:
        """Its parts, or else itself."""
        return self.parts or (self,)

    @property
    def is_filter(self) -> bool:
        """Whether it holds the taps of a convolution, [channels, width]."""
        return self.name.endswith(("conv.weight", "conv1d.weight"))

    @property
    def split_axis(self) -> int | None:
        splits = (any(isinstance(run, Split) for run in runs(dim)) for dim in self.dims)
        return next((axis for axis, is_split in enumerate(splits) if is_split), None)

    def in_layer(self, index: int) -> "Parameter":
        parts = tuple(part.in_layer(index) for part in self.parts)
        return dataclasses.replace(self, name=f"blk.{index}.{self.name}", parts=parts)


def split_name(name: str) -> tuple[int | None, str]:
    """The layer of a tensor, if it is in one, and the rest of its name."""
    if not name.startswith("blk."):
        return None, name
    _, layer, leaf = name.split(".", 2)
    return int(layer), leaf
