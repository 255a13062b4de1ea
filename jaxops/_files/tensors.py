"""Tensors that are not in memory yet, and are read a few rows at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxops._quant.formats import FORMATS

FLOATS = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16), "bf16": np.dtype(jnp.bfloat16)}
KINDS = {*FLOATS, *FORMATS}
_CHUNK_VALUES = 1 << 20


def block_size(kind: str) -> int:
    return 1 if kind in FLOATS else FORMATS[kind].block_size


def row_bytes(kind: str, width: int) -> int:
    if kind in FLOATS:
        return width * FLOATS[kind].itemsize
    return -(-width // block_size(kind)) * FORMATS[kind].block_bytes


def chunks(rows: int, width: int) -> Iterator[range]:
    """Runs of rows that are small enough to be copied and converted freely."""
    step = max(_CHUNK_VALUES // width, 1)
    return (range(rows)[start : start + step] for start in range(0, rows, step))


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Rows of floats or of ggml's blocks. All axes but the last count as rows.

    Attributes:
        kind: One of FLOATS, or a block format.
        read: Takes the index of a row, and fills uint8 [n, row_bytes] from there on.
        scale: NVFP4's global scale: [1], or one for each matrix.
    """

    shape: tuple[int, ...]
    kind: str
    read: Callable[[int, np.ndarray], None]
    scale: "Tensor | None" = None

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.kind, self.width)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def chunks(self) -> Iterator[range]:
        return chunks(self.rows, self.width)

    def data(self, rows: range) -> np.ndarray:
        data = np.empty((len(rows), self.row_bytes), np.uint8)
        self.read(rows.start, data)
        return data

    def values(self) -> np.ndarray:
        """The whole of a small tensor of floats."""
        return self.data(range(self.rows)).view(FLOATS[self.kind]).reshape(self.shape)

    def row_scales(self, rows: range) -> np.ndarray:
        if self.scale is None:
            return np.ones(len(rows), np.float32)
        scales = self.scale.values().astype(np.float32)
        return scales[np.arange(rows.start, rows.stop) // (self.rows // scales.size)]


def read_rows(path: Path, offset: int, first: int, out: np.ndarray) -> None:
    """A `Tensor.read` for rows that lie one after another from `offset`."""
    with path.open("rb") as file:
        file.seek(offset + first * out.shape[1])
        if file.readinto(out.data) != out.size:
            raise ValueError(f"{path} ends before its tensors do")


def computed(shape: tuple[int, ...], compute: Callable[[], np.ndarray]) -> Tensor:
    """A small float32 tensor, whose values are worked out when it is read."""

    def read(first: int, out: np.ndarray) -> None:
        rows = np.ascontiguousarray(compute(), np.float32).reshape(-1, shape[-1])
        out[:] = rows[first : first + len(out)].view(np.uint8)

    return Tensor(shape, "f32", read)


def held(shape: tuple[int, ...], kind: str, fetch: Callable[[], np.ndarray]) -> Tensor:
    """A tensor whose bytes are fetched whole, and dropped once its last row has been read."""
    rows = math.prod(shape[:-1])
    data = functools.cache(lambda: fetch().view(np.uint8).reshape(rows, -1))

    def read(first: int, out: np.ndarray) -> None:
        out[:] = data()[first : first + len(out)]
        if first + len(out) == rows:
            data.cache_clear()

    return Tensor(shape, kind, read)


def take(tensor: Tensor, indices: np.ndarray) -> Tensor:
    """These rows of each matrix, or these elements of a vector."""
    if len(tensor.shape) == 1:
        return computed(indices.shape, lambda: tensor.values()[indices])

    def read(first: int, out: np.ndarray) -> None:
        matrices, places = np.divmod(np.arange(first, first + len(out)), indices.size)
        wanted = matrices * tensor.shape[-2] + indices[places]
        span = range(wanted.min(), wanted.max() + 1)
        if np.array_equal(wanted, np.arange(span.start, span.stop)):
            tensor.read(span.start, out)
        else:
            out[:] = tensor.data(span)[wanted - span.start]

    shape = (*tensor.shape[:-2], indices.size, tensor.width)
    return dataclasses.replace(tensor, shape=shape, read=read)


def take_columns(tensor: Tensor, indices: np.ndarray) -> Tensor:
    """These entries of each row, which must make whole blocks."""
    size = block_size(tensor.kind)
    blocks = indices[::size] // size
    if not np.array_equal(indices, (size * blocks[:, None] + np.arange(size)).ravel()):
        raise ValueError(f"the columns of a matrix in {tensor.kind} can move only {size} at a time")

    def read(first: int, out: np.ndarray) -> None:
        rows = tensor.data(range(first, first + len(out)))
        out[:] = rows.view(f"V{row_bytes(tensor.kind, size)}").take(blocks, axis=1).view(np.uint8)

    return dataclasses.replace(tensor, shape=(*tensor.shape[:-1], indices.size), read=read)


def transposed(tensor: Tensor) -> Tensor:
    """Each of a stack of matrices of floats, which is in memory while its rows are being read."""
    count, width, height = tensor.shape

    def of_matrix(index: int) -> Tensor:
        @functools.cache
        def values() -> np.ndarray:
            return tensor.data(range(index * width, (index + 1) * width)).view(FLOATS[tensor.kind])

        def read(first: int, out: np.ndarray) -> None:
            out.view(FLOATS[tensor.kind])[:] = values()[:, first : first + len(out)].T
            if first + len(out) >= height - 1:  # A reader of every other row may end one early.
                values.cache_clear()

        return Tensor((height, width), tensor.kind, read)

    return stack([of_matrix(index) for index in range(count)])


def take_matrices(tensor: Tensor, run: np.ndarray) -> Tensor:
    """Some neighbouring matrices of a stack."""

    def read(first: int, out: np.ndarray) -> None:
        tensor.read(int(run[0]) * tensor.shape[1] + first, out)

    scale = take(tensor.scale, run) if tensor.scale and tensor.scale.width > 1 else tensor.scale
    return Tensor((len(run), *tensor.shape[1:]), tensor.kind, read, scale)


def stack(matrices: Sequence[Tensor]) -> Tensor:
    """Matrices of one shape and type along a new first axis. Each keeps its global scale."""
    first_matrix, height = matrices[0], matrices[0].rows

    def read(first: int, out: np.ndarray) -> None:
        while len(out):
            index, row = divmod(first, height)
            part, out = np.split(out, [height - row])
            matrices[index].read(row, part)
            first += len(part)

    @functools.cache
    def scales() -> np.ndarray:
        return np.concatenate([matrix.row_scales(range(1)) for matrix in matrices])

    scale = computed((len(matrices),), scales) if first_matrix.scale else None
    return Tensor((len(matrices), *first_matrix.shape), first_matrix.kind, read, scale)
