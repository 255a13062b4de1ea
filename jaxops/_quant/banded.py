"""A model's quantised matrix, in the order in which the CPU's products read it."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxops._quant.array import QuantizedArray

ROWS = 16
_WORD = 4


def fits(rows: int, row_bytes: int) -> bool:
    return rows % ROWS == 0 and row_bytes % _WORD == 0


def to_bands(data: Any) -> Any:
    """NumPy's bytes [rows, row bytes]. In each band of ROWS rows, they take turns word by word."""
    words = data.view(f"u{_WORD}")
    turns = words.reshape(len(data) // ROWS, ROWS, words.shape[1]).swapaxes(1, 2)
    return turns.reshape(words.shape).view(data.dtype)


def shape_in_bands(shape: tuple[int, ...]) -> tuple[int, ...]:
    """For bytes [..., rows, row bytes]."""
    *matrices, rows, row_bytes = shape
    return *matrices, rows // ROWS, row_bytes // _WORD, ROWS * _WORD


def from_bands(data: Array) -> Array:
    return _turns(data).swapaxes(-3, -2).reshape(data.shape)


def take_from_bands(data: Array, rows: Array) -> Array:
    """The bytes of these rows of a matrix, or of the nearest that exist."""
    rows = rows.clip(0, len(data) - 1)
    return _turns(data)[rows // ROWS, :, rows % ROWS].reshape(*rows.shape, data.shape[1])


def _turns(data: Array) -> Array:
    *matrices, rows, row_bytes = data.shape
    return data.reshape(*matrices, rows // ROWS, row_bytes // _WORD, ROWS, _WORD)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Banded:
    """The fields of a `QuantizedArray`, with its bytes in bands. Only fused ops take one.

    A product with few tokens otherwise spends a third of its arithmetic on making that order.
    """

    data: Array  # It has `shape_in_bands`, so that no checkpoint of rows can be restored into it.
    global_scale: Array | None
    format: str = dataclasses.field(metadata={"static": True})
    padding: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return jax.eval_shape(Banded.as_it_lies, self).shape

    def as_it_lies(self) -> QuantizedArray:
        """For its shape and its operands; its values mean nothing."""
        if self.data.ndim < 3 or self.data.shape[-1] != ROWS * _WORD:
            raise ValueError(
                f"a weight of the model has bytes {list(self.data.shape)} in another layout than "
                "its own; restore leaves only into a model that was loaded as theirs was"
            )
        *matrices, bands, words, _ = self.data.shape
        data = self.data.reshape(*matrices, bands * ROWS, words * _WORD)
        return QuantizedArray(data, self.global_scale, self.format, self.padding)

    def in_rows(self) -> QuantizedArray:
        weight = self.as_it_lies()
        return dataclasses.replace(weight, _data=from_bands(weight._data))
