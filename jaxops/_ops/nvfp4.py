"""NVFP4 in NVIDIA's layout: E2M1 codes in adjacent pairs, and an E4M3 scale for each 16."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._core.dispatch import Kernel
from jaxops._core.op import Op, public
from jaxops._quant import floats
from jaxops._quant.arithmetic import bits_of, divide
from jaxops._quant.bit_fields import Bits

_BLOCK = 16
_PAIRS = Bits(_BLOCK, 4)
_INFINITY_BITS = 0x7F800000


def _tiled_size(rows: int, columns: int) -> int:
    return 512 * -(-rows // 128) * -(-columns // 4)


def _tile(scales: Array) -> Array:
    """[..., R, C] to the layout of CUTLASS's SFA and SFB, padded with zeros."""
    *batch, rows, columns = scales.shape
    padded = jnp.pad(scales, [(0, 0)] * len(batch) + [(0, -rows % 128), (0, -columns % 4)])
    tiles = padded.reshape(*batch, -(-rows // 128), 4, 32, -(-columns // 4), 4)
    return tiles.swapaxes(-4, -2).reshape(*batch, _tiled_size(rows, columns))


def _untile(scales: Array, rows: int, columns: int) -> Array:
    batch, down, across = scales.shape[:-1], -(-rows // 128), -(-columns // 4)
    tiles = scales.reshape(*batch, down, across, 32, 4, 4).swapaxes(-4, -2)
    return tiles.reshape(*batch, 128 * down, 4 * across)[..., :rows, :columns]


def _torchao(x: Array, g: Array) -> tuple[Array, Array]:
    magnitudes = bits_of(x) & 0x7FFFFFFF
    has_nan = jnp.max(magnitudes, axis=-1, keepdims=True) > _INFINITY_BITS
    wanted = divide(divide(jnp.max(jnp.abs(x), axis=-1, keepdims=True), floats.E2M1_MAX), g)
    scales = floats.to_e4m3(jnp.fmin(jnp.fmax(wanted, 2**-6), floats.E4M3_MAX))
    y = x * divide(divide(1, g), floats.from_e4m3(scales))
    codes = floats.e2m1_magnitude(y, ties_to_even=True) + 8 * (bits_of(x) < 0)
    return jnp.where(has_nan, 0, codes), jnp.where(has_nan, 0x7F, scales)


def _flash_rt(x: Array) -> tuple[Array, Array]:
    magnitudes = bits_of(x) & 0x7FFFFFFF
    is_number = magnitudes <= _INFINITY_BITS
    largest = jnp.max(jnp.where(is_number, jnp.abs(x), 0), axis=-1, keepdims=True)
    scales = floats.to_e4m3(jnp.minimum(divide(largest, floats.E2M1_MAX), floats.E4M3_MAX))
    inverse = divide(1, floats.from_e4m3(scales))
    # The sign is that of x · inverse, which underflows up to this many units of 2^-149: read from
    # the bits, since XLA flushes subnormals. The inverse of 3, 5, ... 15 is rounded up.
    vanishing = floats.from_e4m3(scales) * jnp.where(scales & 7 == 0, 0.5, 0.499)
    negative = (bits_of(x) < 0) & is_number & (magnitudes.astype(jnp.float32) > vanishing)
    return floats.e2m1_magnitude(x * inverse, ties_to_even=False) + 8 * negative, scales


def _quantize(
    x: Array, global_scale: Array | None, tiled: bool, recipe: str
) -> tuple[Array, Array]:
    *leading, width = x.shape
    blocks = x.astype(jnp.float32).reshape(*leading, width // _BLOCK, _BLOCK)
    g = jnp.float32(1) if global_scale is None else global_scale[..., None, None, None]
    codes, scales = _torchao(blocks, g) if recipe == "torchao" else _flash_rt(blocks)
    scales = scales[..., 0].astype(jnp.uint8)
    return (
        _PAIRS.pack(codes).reshape(*leading, width // 2),
        lax.bitcast_convert_type(_tile(scales) if tiled else scales[..., 0, :], jnp.float8_e4m3fn),
    )


def _dequantize(
    codes: Array, scales: Array, global_scale: Array | None, tiled: bool, dtype: np.dtype
) -> Array:
    *batch, rows, size = codes.shape
    columns = 2 * size // _BLOCK
    values = floats.from_e2m1(_PAIRS.unpack(codes.reshape(*batch, rows, columns, _PAIRS.nbytes)))
    wide = scales.astype(jnp.float32)
    values *= (_untile(wide, rows, columns) if tiled else wide[..., None, :])[..., None]
    if global_scale is not None:
        values *= global_scale[..., None, None, None]
    return values.reshape(*batch, rows, 2 * size).astype(dtype)


_KERNELS = {"cuda": Kernel(kind=lambda tiled, **_: "tiled" if tiled else "rows")}
# Untiled, each row is a matrix of its own to these ops, so that the rows can be sharded.
_quantize_op = Op(
    "quantize_nvfp4", "x: ... r k, global_scale: ...?", _quantize, kernels=_KERNELS, expanded=["x"]
)
_dequantize_op = Op(
    "dequantize_nvfp4",
    "codes: ... r c, scales: ... s, global_scale: ...?",
    _dequantize,
    kernels=_KERNELS,
)


def _is_tiled(op: str, layout: str) -> bool:
    if layout not in ("rows", "tiled"):
        raise ValueError(f"{op}: layout must be 'rows' or 'tiled', got {layout!r}")
    return layout == "tiled"


def _checked_scale(op: str, global_scale: ArrayLike | None, tiled: bool) -> Array | None:
    if global_scale is None:
        return None
    scale = checks.array(op, "global_scale", global_scale).astype(jnp.float32)
    return scale.reshape(()) if scale.size == 1 else scale if tiled else scale[..., None]


@public
def quantize_nvfp4(
    x: ArrayLike,
    *,
    global_scale: ArrayLike | None = None,
    layout: str = "rows",
    recipe: str = "torchao",
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Quantises `x` to NVFP4 in one pass, giving the exact bytes of the encoder `recipe`.

    Infinity gives the scale 448 and the code for ±6. Under "torchao" a block that holds NaN gets
    the scale NaN and zero codes; under "flash_rt" NaN is left out of the scale and gets code 7.

    Args:
        x: [..., R, K], where K is a multiple of 16.
        global_scale: The positive multiplier g of all decoded values, as a scalar or one for each
            matrix. `max(abs(x)) / (6 * 448)` uses the whole range of the block scales.
        layout: "rows" for scales [..., R, K/16], or "tiled" for the flat, zero-padded SFA/SFB
            buffer that block-scaled GEMMs read, [..., 512·⌈R/128⌉·⌈K/64⌉].
        recipe: "torchao", which rounds ties to even and keeps scales at 2^-6 or more, or
            "flash_rt", which rounds ties towards zero and takes no `global_scale`.
        implementation: "xla", "native", or None for the fastest.

    Returns:
        The uint8 codes [..., R, K/2], even elements in the low nibbles, and float8_e4m3fn scales.
    """
    op = "quantize_nvfp4"
    x, tiled = lax.stop_gradient(checks.floats(op, "x", x)), _is_tiled(op, layout)
    if x.ndim < 2 or x.shape[-1] % _BLOCK:
        raise ValueError(
            f"{op}: x must have shape [..., R, K] with K a multiple of 16, got {list(x.shape)}"
        )
    if recipe not in ("torchao", "flash_rt"):
        raise ValueError(f"{op}: recipe must be 'torchao' or 'flash_rt', got {recipe!r}")
    if recipe == "flash_rt" and global_scale is not None:
        raise ValueError(f"{op}: the recipe 'flash_rt' takes no global_scale")
    codes, scales = _quantize_op(
        x=x if tiled else x[..., None, :],
        global_scale=lax.stop_gradient(_checked_scale(op, global_scale, tiled)),
        tiled=tiled,
        recipe=recipe,
        implementation=implementation,
    )
    return (codes if tiled else codes.squeeze(-2)), scales


@public
def dequantize_nvfp4(
    codes: ArrayLike,
    scales: ArrayLike,
    *,
    global_scale: ArrayLike | None = None,
    layout: str = "rows",
    dtype: DTypeLike = jnp.float32,
    implementation: str | None = None,
) -> Array:
    """The values [..., R, K] of `quantize_nvfp4`'s results: code · scale · global_scale."""
    op = "dequantize_nvfp4"
    codes, scales = checks.array(op, "codes", codes), checks.array(op, "scales", scales)
    tiled = _is_tiled(op, layout)
    for name, x, wanted in ("codes", codes, "uint8"), ("scales", scales, "float8_e4m3fn"):
        if x.dtype.name != wanted:
            raise TypeError(f"{op}: {name} must be {wanted}, got {x.dtype}")
    if codes.ndim < 2 or codes.shape[-1] % _PAIRS.nbytes:
        raise ValueError(
            f"{op}: codes must have shape [..., R, K/2] with K a multiple of 16, "
            f"got {list(codes.shape)}"
        )
    *batch, rows, size = codes.shape
    columns = size // _PAIRS.nbytes
    expected = [*batch, _tiled_size(rows, columns)] if tiled else [*batch, rows, columns]
    if list(scales.shape) != expected:
        raise ValueError(
            f"{op}: scales must have shape {expected} for codes {list(codes.shape)} in the layout "
            f"{layout!r}, got {list(scales.shape)}"
        )
    values = _dequantize_op(
        codes=codes if tiled else codes[..., None, :],
        scales=scales,
        global_scale=_checked_scale(op, global_scale, tiled),
        tiled=tiled,
        dtype=checks.float_dtype(op, "dtype", dtype),
        implementation=implementation,
    )
    return values if tiled else values.squeeze(-2)
