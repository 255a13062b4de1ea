"""The kinds of field that a block of quantised values is made of."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Half:
    """One float16, read as float32 [..., 1]."""

    nbytes = 2

    def unpack(self, data: Array) -> Array:
        # By shifts, since an exported program cannot bitcast between widths with symbolic sizes.
        low, high = data[..., :1].astype(jnp.uint16), data[..., 1:].astype(jnp.uint16)
        return lax.bitcast_convert_type(low | high << 8, jnp.float16).astype(jnp.float32)

    def pack(self, value: Array) -> Array:
        """What would round to infinity becomes NaN."""
        half = jnp.where(jnp.abs(value) < 65520, value, jnp.nan).astype(jnp.float16)
        bits = lax.bitcast_convert_type(half, jnp.uint16)
        return jnp.concatenate([bits, bits >> 8], axis=-1).astype(jnp.uint8)


@dataclasses.dataclass(frozen=True)
class Bits:
    """`count` unsigned integers of `width` bits, read as int32 [..., count].

    They fill runs of `span` bytes: first the lowest bits of every byte of the run, then the next.
    """

    count: int
    width: int = 8
    span: int = 1

    @property
    def nbytes(self) -> int:
        return self.count * self.width // 8

    def _shifts(self, rank: int) -> Array:
        shifts = jnp.arange(0, 8, self.width, dtype=jnp.int32)
        return lax.broadcast_to_rank(shifts[:, None], rank)

    def unpack(self, data: Array) -> Array:
        runs = data.astype(jnp.int32).reshape(
            *data.shape[:-1], self.nbytes // self.span, 1, self.span
        )
        values = (runs >> self._shifts(runs.ndim)) & (2**self.width - 1)
        return values.reshape(*data.shape[:-1], self.count)

    def pack(self, values: Array) -> Array:
        """Keeps the low `width` bits of each value."""
        leading = values.shape[:-1]
        runs = values.reshape(*leading, self.nbytes // self.span, 8 // self.width, self.span)
        placed = (runs.astype(jnp.int32) & (2**self.width - 1)) << self._shifts(runs.ndim)
        return placed.sum(-2).astype(jnp.uint8).reshape(*leading, self.nbytes)


@dataclasses.dataclass(frozen=True)
class SixBitPairs:
    """Eight 6-bit scales and then eight 6-bit minimums in 12 bytes, read as int32 [..., 16]."""

    nbytes = 12

    def unpack(self, data: Array) -> Array:
        a, b, rest = jnp.split(data.astype(jnp.int32), 3, axis=-1)
        parts = [a & 63, rest & 15 | a >> 6 << 4, b & 63, rest >> 4 | b >> 6 << 4]
        return jnp.concatenate(parts, axis=-1)

    def pack(self, values: Array) -> Array:
        a, a_late, b, b_late = jnp.split(values, 4, axis=-1)
        parts = [a | a_late >> 4 << 6, b | b_late >> 4 << 6, a_late & 15 | (b_late & 15) << 4]
        return jnp.concatenate(parts, axis=-1).astype(jnp.uint8)


Field = Half | Bits | SixBitPairs
