"""Moves tensors from files to the device, stacking and quantising them on the way."""

import dataclasses
import io
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array

import jaxops
from jaxops._models.layers import Projection, Weight
from jaxops._models.memory import Arena
from jaxops._quant import formats
from jaxops._quant.array import QuantizedArray

FORMATS = ("q8_0", "q4_0")
_HEAD_FORMAT = "q8_0"  # Its errors reach the logits undamped.
# Blocks are independent, so every tensor can pass through one small buffer: `quantize` is compiled
# once, and no tensor is ever in memory unpacked.
_STAGE_SHAPE = (512, 1024)


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A row-major tensor in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def open(self) -> io.BufferedReader:
        file = self.path.open("rb")
        file.seek(self.offset)
        return file


def _stacked_shape(tensors: Sequence[StoredTensor]) -> tuple[int, ...]:
    return (sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:])


class Loader:
    """Each method stacks its tensors along their first axis.

    Args:
        quantize: The format of matrices, or None to keep the file's.
        on_read: Is told how many bytes have been read so far.
    """

    def __init__(self, quantize: str | None, on_read: Callable[[int], object]) -> None:
        if quantize is not None and str(quantize).lower() not in FORMATS:
            raise ValueError(f"quantize must be one of {', '.join(FORMATS)}; got {quantize!r}")
        self._format = quantize and quantize.lower()
        self._on_read = on_read
        self._bytes_read = 0
        self._arena = Arena()
        self._stages: dict[np.dtype, np.ndarray] = {}

    def float32(self, tensor: StoredTensor) -> np.ndarray:
        values = np.empty(tensor.shape, tensor.dtype)
        with tensor.open() as file:
            self._fill(values, file)
        return values.astype(np.float32)

    def dense(self, tensors: Sequence[StoredTensor]) -> Array:
        if len({tensor.dtype for tensor in tensors}) > 1:
            return jax.device_put(np.concatenate([self.float32(tensor) for tensor in tensors]))
        values = rest = self._arena.empty(_stacked_shape(tensors), tensors[0].dtype)
        for tensor in tensors:
            part, rest = np.split(rest, [tensor.shape[0]])
            with tensor.open() as file:
                self._fill(part, file)
        return _on_device(values)

    def matrix(self, tensors: Sequence[StoredTensor]) -> Weight:
        return self._packed(tensors, self._format) if self._format else self.dense(tensors)

    def head(self, tensor: StoredTensor) -> Weight:
        return self._packed([tensor], _HEAD_FORMAT) if self._format else self.dense([tensor])

    def projection(
        self, weights: Sequence[StoredTensor], biases: Sequence[StoredTensor]
    ) -> Projection:
        runs = itertools.groupby(weights, lambda tensor: tensor.dtype)
        parts = tuple(self.matrix(list(run)) for _, run in runs)
        return Projection(parts, self.dense(biases) if biases else None)

    def _packed(self, tensors: Sequence[StoredTensor], format: str) -> Weight:
        layout, shape = formats.FORMATS[format], _stacked_shape(tensors)
        if shape[-1] % layout.block_size:
            warnings.warn(
                f"matrices with rows of {shape[-1]} stay unquantised: "
                f"{format} needs a multiple of {layout.block_size}",
                stacklevel=1,
            )
            return self.dense(tensors)

        def packed_size(values: int) -> int:
            return values // layout.block_size * layout.block_bytes

        data = self._arena.empty((*shape[:-1], packed_size(shape[-1])), np.uint8)
        rest = data.reshape(-1)
        for tensor in tensors:
            stage = self._stage(tensor.dtype)
            with tensor.open() as file:
                for start in range(0, tensor.size, stage.size):
                    count = min(stage.size, tensor.size - start)
                    self._fill(stage.reshape(-1)[:count], file)
                    blocks = jaxops.quantize(jax.device_put(stage), format).to_ggml()
                    part, rest = np.split(rest, [packed_size(count)])
                    part[:] = np.asarray(blocks).reshape(-1)[: part.size]
        return QuantizedArray.from_ggml(_on_device(data), format, shape)

    def _stage(self, dtype: np.dtype) -> np.ndarray:
        if dtype not in self._stages:
            self._stages[dtype] = self._arena.empty(_STAGE_SHAPE, dtype)
            self._stages[dtype][:] = 0
        return self._stages[dtype]

    def _fill(self, values: np.ndarray, file: io.BufferedReader) -> None:
        if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
            raise ValueError(f"{file.name} ends before its tensors do")
        self._bytes_read += values.nbytes
        self._on_read(self._bytes_read)


def _on_device(values: np.ndarray) -> Array:
    # Waiting keeps host copies from piling up in front of a GPU.
    return jax.device_put(values).block_until_ready()
