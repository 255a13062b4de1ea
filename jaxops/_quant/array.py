"""An array that stays in a block format."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.export import exportable
from jaxops._core.op import public
from jaxops._quant import formats, indexing, interleaving


@exportable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """Values packed along their last axis. Make one with `quantize` or `from_ggml`.

    It is a pytree whose bytes keep all the other axes, so those can be indexed, mapped and
    sharded.

    Attributes:
        format: ggml's name for the block format, in lower case.
        global_scale: NVFP4's float32 multiplier of the values, or None. A stack has one for each
            matrix.
    """

    _data: Array  # uint8 [..., bytes of a row], in GGUF's layout, unless its rows are interleaved.
    global_scale: Array | None
    format: str = dataclasses.field(metadata={"static": True})
    _padding: int = dataclasses.field(default=0, metadata={"static": True})
    _interleaved: bool = dataclasses.field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        # Once `vmap` has taken the groups of a stack, what is left would pass for a matrix.
        mapped = getattr(self._data, "batch_dim", None) if self._interleaved else None
        if isinstance(mapped, int) and mapped > self._data.ndim - 3:
            _refuse_mapped_rows()

    def _shape_of_bytes(self) -> tuple[int, ...]:
        """In GGUF's layout."""
        shape = self._data.shape
        if self._interleaved != (shape[-1:] == (interleaving.TURN_BYTES,)):
            raise ValueError(
                f"QuantizedArray: its bytes {list(shape)} are in another layout than its own; "
                "restore a checkpoint only into arrays that are repacked as the saved ones were"
            )
        if self._interleaved and len(shape) < 3:
            _refuse_mapped_rows()
        return interleaving.shape_in_rows(shape) if self._interleaved else shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        layout = formats.FORMATS[self.format]
        *leading, row_bytes = self._shape_of_bytes()
        return (*leading, row_bytes // layout.block_bytes * layout.block_size - self._padding)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """That of the values: float32."""
        return np.dtype(np.float32)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def __repr__(self) -> str:
        try:
            shape: object = self.shape
        except (AttributeError, ValueError):  # Transformations put other things at the leaves.
            shape = self._data
        return f"QuantizedArray({self.format}, {shape}{', repacked' * self._interleaved})"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a QuantizedArray is packed; jaxops.dequantize gives its values")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["QuantizedArray"]:
        return (self[i] for i in range(len(self)))

    @public
    def __getitem__(self, index: Any) -> "QuantizedArray":
        """Indexes as JAX does, on any axis but the last. Whole groups of 16 rows stay repacked."""
        shape = self.shape
        index = indexing.of_leading_axes(index, shape)
        if all(map(indexing.is_all, index)):
            return self
        data, is_interleaved = self._data, self._interleaved
        if not is_interleaved:
            data = data[index]
        elif groups := indexing.in_units(index[-1], shape[-2], interleaving.GROUP_ROWS):
            data = data[*index[:-1], groups]
        elif len(shape) == 2:
            data, is_interleaved = interleaving.take_rows(data, jnp.arange(len(self))[index]), False
        else:
            data, is_interleaved = self._in_rows()._data[index], False
        part = dataclasses.replace(self, _data=data, _interleaved=is_interleaved)
        if self.global_scale is None:
            return part
        scale = for_each_matrix(self.global_scale, shape)
        if scale.ndim == len(shape) - 2 and isinstance(index[-1], slice):
            scale = scale[index[:-1]]
        else:
            scale = _spread(scale, shape[:-1])[index]
        return dataclasses.replace(part, global_scale=scale)

    @staticmethod
    @public
    def concatenate(arrays: Sequence["QuantizedArray"], axis: int = 0) -> "QuantizedArray":
        """Joins arrays of one format along any axis but the last, and changes no value.

        NVFP4 matrices that are joined keep their own `global_scale`, as one for each row. The
        result is repacked if all the arrays are.
        """
        arrays = list(arrays)
        axis = _checked_axis("QuantizedArray.concatenate", arrays, axis)
        if not all(q._interleaved for q in arrays):
            arrays = [q._in_rows() for q in arrays]
        data, scale = jnp.concatenate([q._data for q in arrays], axis), None
        if any(q.global_scale is not None for q in arrays):
            scales = [jnp.float32(1) if q.global_scale is None else q.global_scale for q in arrays]
            depth = max(axis + 1, arrays[0].ndim - 2, *(x.ndim for x in scales))
            pairs = zip(scales, arrays, strict=True)
            scale = jnp.concatenate([_spread(x, q.shape[:depth]) for x, q in pairs], axis)
        return dataclasses.replace(arrays[0], _data=data, global_scale=scale)

    def repack(self) -> "QuantizedArray":
        """The same values, laid out for the kernels of the platform that the array is on.

        Every op takes either layout, on any platform. For a CPU, groups of 16 rows are
        interleaved, which speeds up products with few tokens. The array is returned as it is on
        other platforms, under `implementation="xla"`, and unless each device's shard has a
        multiple of 16 rows, of a multiple of 4 bytes. Inside `jit`, the platform is JAX's default.

        The rows of a repacked array can be indexed and sharded, but not mapped over.
        """
        if self._interleaved or not interleaving.pays(self._data):
            return self
        data = interleaving.interleaved(self._data)
        return dataclasses.replace(self, _data=data, _interleaved=True)

    def _in_rows(self) -> "QuantizedArray":
        """Undoes `repack`."""
        if self._shape_of_bytes() == self._data.shape:
            return self
        data = interleaving.deinterleaved(self._data)
        return dataclasses.replace(self, _data=data, _interleaved=False)

    @classmethod
    def from_ggml(
        cls,
        data: ArrayLike,
        format: str,
        shape: Sequence[int],
        *,
        global_scale: ArrayLike | None = None,
    ) -> "QuantizedArray":
        """Wraps the bytes of a GGUF tensor. A JAX array of shape [..., row bytes] is not copied.

        Args:
            data: uint8, flat or with a row of bytes for each row of values.
            format: ggml's name, in any letter case.
            shape: The shape of the values, slowest axis first.
            global_scale: The multiplier that NVFP4 needs and its bytes lack; 1 if there is none.
                A scalar, or one for each index of the first axes, such as each expert or row.
        """
        op = "QuantizedArray.from_ggml"
        layout = formats.find(op, format)
        shape = tuple(checks.static_int(op, "shape", size) for size in shape)
        if not shape or min(shape) < 0 or shape[-1] % layout.block_size:
            raise ValueError(
                f"{op}: shape must end in a multiple of {layout.block_size} for {layout.name}, "
                f"got {list(shape)}"
            )
        packed: Any = data if isinstance(data, Array) else np.asarray(data)
        if packed.dtype != np.uint8:
            raise TypeError(f"{op}: data must be uint8, got {packed.dtype}")
        rows = (*shape[:-1], shape[-1] // layout.block_size * layout.block_bytes)
        if packed.size != math.prod(rows):
            raise ValueError(
                f"{op}: data must hold {math.prod(rows)} bytes for {layout.name} {list(shape)}, "
                f"got {packed.size}"
            )
        if layout.name != "nvfp4" and global_scale is not None:
            raise ValueError(f"{op}: only nvfp4 has a global_scale, got one for {layout.name}")
        scale = _checked_scale(op, global_scale, shape) if layout.name == "nvfp4" else None
        return cls(jnp.asarray(packed.reshape(rows)), scale, layout.name)

    def to_ggml(self) -> Array:
        """The uint8 bytes [..., row bytes] as GGUF stores them, without any `global_scale`."""
        if self._padding:
            block = formats.FORMATS[self.format].block_size
            raise ValueError(
                f"QuantizedArray.to_ggml: GGUF needs {self.format} rows that are a multiple of "
                f"{block}, got {self.shape[-1]}"
            )
        return self._in_rows()._data


def repacked_in_place(
    data: np.ndarray, global_scale: Array | None, format: str, padding: int
) -> QuantizedArray:
    """As `repack`, for a loader's own bytes. They are overwritten, and stay on the host."""
    pays = interleaving.pays(data)
    stored: Any = interleaving.interleave_in_place(data) if pays else data
    return QuantizedArray(stored, global_scale, format, padding, pays)


def bytes_in_rows(q: QuantizedArray) -> np.ndarray:
    """Undoes `repacked_in_place`, on the host. Unlike `to_ggml`, it keeps any padding."""
    data: Any = np.asarray(q._data)
    return np.asarray(interleaving.to_rows(data)) if q._interleaved else data


def _refuse_mapped_rows() -> NoReturn:
    raise ValueError(
        "QuantizedArray: the rows of a repacked array cannot be mapped or scanned over; "
        "use the array from before repack()"
    )


def _spread(scale: Array, axes: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(scale, axes, range(scale.ndim))


def for_each_matrix(scale: Array, shape: tuple[int, ...]) -> Array:
    """Gives `scale` every axis of a stack, since `vmap` and `scan` need those in every leaf."""
    return _spread(scale, shape[: max(len(shape) - 2, scale.ndim)])


def _checked_axis(op: str, arrays: Sequence[QuantizedArray], axis: int) -> int:
    if not arrays or not all(isinstance(q, QuantizedArray) for q in arrays):
        found = [type(q).__name__ for q in arrays]
        raise TypeError(f"{op}: arrays must be one or more QuantizedArrays, got {found}")
    if len(names := sorted({q.format for q in arrays})) > 1:
        raise ValueError(f"{op}: arrays must have one format, got {' and '.join(names)}")
    axis, ndim = checks.static_int(op, "axis", axis), arrays[0].ndim
    if not -ndim <= axis < ndim or axis % ndim == ndim - 1:
        raise ValueError(f"{op}: axis must be one of {ndim} axes, and not the last, got {axis}")
    axis %= ndim
    if len({(q.shape[:axis], q.shape[axis + 1 :]) for q in arrays}) > 1:
        shapes = [list(q.shape) for q in arrays]
        raise ValueError(f"{op}: shapes may differ only on axis {axis}, got {shapes}")
    return axis


def _checked_scale(op: str, global_scale: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    if global_scale is None:
        raise ValueError(
            f"{op}: nvfp4 needs global_scale=, which its bytes leave out: pass the array's "
            "`.global_scale`, the GGUF file's `.scale` tensor, or 1 if there is none"
        )
    scale = checks.array(op, "global_scale", global_scale).astype(jnp.float32)
    scale = scale.reshape(()) if scale.size == 1 else scale
    if scale.shape != shape[:-1][: scale.ndim]:
        raise ValueError(
            f"{op}: global_scale must be a scalar, or have the first axes of "
            f"{list(shape[:-1])}, got {list(scale.shape)}"
        )
    return for_each_matrix(scale, shape)
