"""ggml's block formats: a block's fields, the values they stand for, and how to choose them."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._quant import encoders, floats, grids
from jaxops._quant.bit_fields import Bits, Field, Half, SixBitPairs

# No format with a float16 scale holds this, and the searches' squares of more could overflow.
_BEYOND_HALF_SCALES = 2.0**29


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """`values` takes the `fields` in order; `choose` takes blocks and gives the fields."""

    name: str
    block_size: int
    fields: Sequence[Field]
    values: Callable[..., Array]
    choose: Callable[[Array], Sequence[Array]] | None = None
    grid: grids.Grid | None = None
    # A row's length must be a multiple of this. Below `block_size`, the last block is padded.
    row_multiple: int | None = None

    @property
    def block_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    def decode(self, data: Array) -> Array:
        """uint8 [..., blocks · block_bytes] to float32 [..., blocks · block_size]."""
        *leading, size = data.shape
        count = size // self.block_bytes
        ends = np.cumsum([field.nbytes for field in self.fields])
        parts = jnp.split(data.reshape(*leading, count, self.block_bytes), ends[:-1], axis=-1)
        fields = (field.unpack(part) for field, part in zip(self.fields, parts, strict=True))
        return self.values(*fields).reshape(*leading, count * self.block_size)

    def encode(self, x: Array) -> Array:
        assert self.choose is not None
        *leading, size = x.shape
        count = size // self.block_size
        blocks = x.reshape(*leading, count, self.block_size)
        fits = jnp.all(jnp.abs(blocks) < _BEYOND_HALF_SCALES, axis=-1, keepdims=True)
        parts = [
            field.pack(jnp.where(fits, value, jnp.nan) if isinstance(field, Half) else value)
            for field, value in zip(self.fields, self.choose(blocks), strict=True)
        ]
        return jnp.concatenate(parts, axis=-1).reshape(*leading, count * self.block_bytes)


def _each(values: Array, run: int) -> Array:
    """One value per run, as one per element."""
    return jnp.repeat(values, run, axis=-1)


def _signed(byte: Array) -> Array:
    return (byte ^ 128) - 128


def _iq4(codes: Array) -> Array:
    return jnp.asarray(encoders.IQ4_LEVELS)[codes]


def _with_fifth_bits(fields: Sequence[Array]) -> Sequence[Array]:
    """Codes of five bits are two fields: their top bits, and then their nibbles."""
    *header, codes = fields
    return *header, codes >> 4, codes


def _q2_k(pairs: Array, codes: Array, d: Array, dmin: Array) -> Array:
    return _each(d * (pairs & 15), 16) * codes - _each(dmin * (pairs >> 4), 16)


def _choose_q2_k(x: Array) -> Sequence[Array]:
    d, dmin, scales, minimums, codes = encoders.affine(x, 16, 3, 15)
    return scales | minimums << 4, codes, d, dmin


def _q3_k(high: Array, low: Array, scale_low: Array, scale_high: Array, d: Array) -> Array:
    return _each(d * (scale_low + 16 * scale_high - 32), 16) * (low + 4 * high - 4)


def _choose_q3_k(x: Array) -> Sequence[Array]:
    d, scales, codes = encoders.symmetric(x, 4, 32)
    return codes >> 2, codes, scales + 32, (scales + 32) >> 4, d


def _q4_k(d: Array, dmin: Array, pairs: Array, codes: Array) -> Array:
    return _each(d * pairs[..., :8], 32) * codes - _each(dmin * pairs[..., 8:], 32)


def _choose_q4_k(x: Array, top: int = 15) -> Sequence[Array]:
    d, dmin, scales, minimums, codes = encoders.affine(x, 32, top, 63)
    return d, dmin, jnp.concatenate([scales, minimums], axis=-1), codes


def _q6_k(low: Array, high: Array, scales: Array, d: Array) -> Array:
    return _each(d * _signed(scales), 16) * (low + 16 * high - 32)


def _choose_q6_k(x: Array) -> Sequence[Array]:
    d, scales, codes = encoders.symmetric(x, 32, 128)
    return codes, codes >> 4, scales, d


def _iq4_xs(d: Array, scale_high: Array, scale_low: Array, codes: Array) -> Array:
    return _each(d * (scale_low + 16 * scale_high - 32), 32) * _iq4(codes)


def _choose_iq4_xs(x: Array) -> Sequence[Array]:
    d, scales, codes = encoders.iq4_xs(x)
    return d, (scales + 32) >> 4, scales + 32, codes


def _from_grid(grid: grids.Grid, steps: Array, entries: Array, minus: Array) -> Array:
    magnitudes = jnp.asarray(grid.magnitudes)[entries].reshape(minus.shape)
    return _each(steps, 256 // steps.shape[-1]) * magnitudes * (1 - 2 * minus)


def _steps(d: Array, scales: Array, unit: float) -> Array:
    return d * (0.5 + scales.astype(jnp.float32)) * unit


def _with_eighth_signs(sevens: Array) -> Array:
    """The eighth of each seven makes the minus signs even."""
    return _SIGNS.unpack(sevens | (jnp.bitwise_count(sevens).astype(jnp.int32) & 1) << 7)


def _scales_and_signs(runs: Array) -> tuple[Array, Array]:
    """Each run's four bytes [..., 8, 4] are four times seven signs, and then its scale."""
    word = runs[..., 0] | runs[..., 1] << 8 | runs[..., 2] << 16 | runs[..., 3] << 24
    sevens = jnp.stack([word >> shift & 127 for shift in (0, 7, 14, 21)], axis=-1)
    return runs[..., 3] >> 4, _with_eighth_signs(sevens.reshape(*runs.shape[:-2], 32))


def _iq2_xxs(d: Array, data: Array) -> Array:
    runs = data.reshape(*data.shape[:-1], 8, 8)
    scales, minus = _scales_and_signs(runs[..., 4:])
    return _from_grid(grids.IQ2_XXS, _steps(d, scales, 0.25), runs[..., :4], minus)


def _iq2_xs(d: Array, data: Array, scales: Array) -> Array:
    words = data[..., ::2] | data[..., 1::2] << 8
    minus = _with_eighth_signs(words >> 9)
    return _from_grid(grids.IQ2_XS, _steps(d, scales, 0.25), words & 511, minus)


def _iq2_s(d: Array, low: Array, minus: Array, high: Array, scales: Array) -> Array:
    return _from_grid(grids.IQ2_S, _steps(d, scales, 0.25), low + 256 * high, minus)


def _iq3_xxs(d: Array, entries: Array, data: Array) -> Array:
    scales, minus = _scales_and_signs(data.reshape(*data.shape[:-1], 8, 4))
    return _from_grid(grids.IQ3_XXS, _steps(d, scales, 0.5), entries, minus)


def _iq3_s(d: Array, low: Array, high: Array, minus: Array, scales: Array) -> Array:
    return _from_grid(grids.IQ3_S, d * (1 + 2 * scales), low + 256 * high, minus)


def _mxfp4(exponent: Array, codes: Array) -> Array:
    # A table, since XLA would flush the subnormal products to zero.
    with np.errstate(over="ignore"):
        table = np.ldexp(floats.E2M1 + 0, np.arange(-127, 129)[:, None]).astype(np.float32)
    return jnp.asarray(table.ravel())[16 * exponent + codes]


def _nvfp4(scales: Array, codes: Array) -> Array:
    steps = jnp.where(scales == 0x7F, 0, floats.from_e4m3(scales))
    return _each(steps, 16) * floats.from_e2m1(codes)


_D, _NIBBLES, _FIFTH_BITS, _SIGNS = Half(), Bits(32, 4, span=16), Bits(32, 1), Bits(256, 1)
_K_BITS, _K_PAIRS, _K_NIBBLES = (Bits(256, width, span=32) for width in (1, 2, 4))

_ALL = [
    Format("q4_0", 32, [_D, _NIBBLES], lambda d, q: d * (q - 8), lambda x: encoders.centred(x, 8)),
    Format(
        "q4_1", 32, [_D, _D, _NIBBLES], lambda d, m, q: d * q + m, lambda x: encoders.offset(x, 15)
    ),
    Format(
        "q5_0",
        32,
        [_D, _FIFTH_BITS, _NIBBLES],
        lambda d, high, low: d * (low + 16 * high - 16),
        lambda x: _with_fifth_bits(encoders.centred(x, 16)),
    ),
    Format(
        "q5_1",
        32,
        [_D, _D, _FIFTH_BITS, _NIBBLES],
        lambda d, m, high, low: d * (low + 16 * high) + m,
        lambda x: _with_fifth_bits(encoders.offset(x, 31)),
    ),
    Format("q8_0", 32, [_D, Bits(32)], lambda d, q: d * _signed(q), encoders.signed_bytes),
    Format("q2_k", 256, [Bits(16), _K_PAIRS, _D, _D], _q2_k, _choose_q2_k),
    Format(
        "q3_k",
        256,
        [_K_BITS, _K_PAIRS, Bits(16, 4, span=8), Bits(16, 2, span=4), _D],
        _q3_k,
        _choose_q3_k,
    ),
    Format("q4_k", 256, [_D, _D, SixBitPairs(), _K_NIBBLES], _q4_k, _choose_q4_k),
    Format(
        "q5_k",
        256,
        [_D, _D, SixBitPairs(), _K_BITS, _K_NIBBLES],
        lambda d, dmin, pairs, high, low: _q4_k(d, dmin, pairs, low + 16 * high),
        lambda x: _with_fifth_bits(_choose_q4_k(x, 31)),
    ),
    Format("q6_k", 256, [Bits(256, 4, span=64), _K_PAIRS, Bits(16), _D], _q6_k, _choose_q6_k),
    Format("iq4_nl", 32, [_D, _NIBBLES], lambda d, q: d * _iq4(q), encoders.iq4_nl),
    Format(
        "iq4_xs", 256, [_D, Bits(8, 2), Bits(8, 4), Bits(256, 4, span=16)], _iq4_xs, _choose_iq4_xs
    ),
    Format("iq2_xxs", 256, [_D, Bits(64)], _iq2_xxs, grid=grids.IQ2_XXS),
    Format("iq2_xs", 256, [_D, Bits(64), Bits(16, 4)], _iq2_xs, grid=grids.IQ2_XS),
    Format(
        "iq2_s", 256, [_D, Bits(32), _SIGNS, Bits(32, 2), Bits(16, 4)], _iq2_s, grid=grids.IQ2_S
    ),
    Format("iq3_xxs", 256, [_D, Bits(64), Bits(32)], _iq3_xxs, grid=grids.IQ3_XXS),
    Format("iq3_s", 256, [_D, Bits(64), Bits(64, 1), _SIGNS, Bits(8, 4)], _iq3_s, grid=grids.IQ3_S),
    Format("mxfp4", 32, [Bits(1), _NIBBLES], _mxfp4, encoders.mxfp4),
    Format("nvfp4", 64, [Bits(4), Bits(64, 4, span=8)], _nvfp4, encoders.nvfp4, row_multiple=16),
]
FORMATS = {format.name: format for format in _ALL}


def find(op: str, name: str) -> Format:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise ValueError(f"{op}: format must be one of {', '.join(FORMATS)}; got {name!r}")
    return FORMATS[name.lower()]
