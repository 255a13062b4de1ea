"""An array that stays in a block format."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._quant import formats


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """Values packed along their last axis. Make one with `quantize` or `from_ggml`.

    It is a pytree whose bytes keep all the other axes, so those can be mapped and sharded.

    Attributes:
        format: ggml's name for the block format, in lower case.
        global_scale: NVFP4's float32 multiplier of the values, or None. A stack has one for each
            matrix.
    """

    _data: Array  # uint8 [..., bytes of a row], in GGUF's layout.
    global_scale: Array | None
    format: str = dataclasses.field(metadata={"static": True})
    _padding: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        layout = formats.FORMATS[self.format]
        blocks = self._data.shape[-1] // layout.block_bytes
        return (*self._data.shape[:-1], blocks * layout.block_size - self._padding)

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def __repr__(self) -> str:
        # Transformations put other things than arrays at the leaves.
        shape = self.shape if getattr(self._data, "shape", None) else self._data
        return f"QuantizedArray({self.format}, {shape})"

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
        return self._data


def for_each_matrix(scale: Array, shape: tuple[int, ...]) -> Array:
    """Gives `scale` every axis of a stack, since `vmap` and `scan` need those in every leaf."""
    axes = shape[: max(len(shape) - 2, scale.ndim)]
    return lax.broadcast_in_dim(scale, axes, range(scale.ndim))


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
