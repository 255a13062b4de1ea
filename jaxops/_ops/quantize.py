"""To and from the block formats."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._core.dispatch import Kernel, one_kind
from jaxops._core.op import Op, public
from jaxops._quant import floats, formats, weights
from jaxops._quant.arithmetic import divide
from jaxops._quant.array import QuantizedArray, for_each_matrix


def _quantize(x: Array, multiplier: Array | None, format: str) -> Array:
    layout = formats.FORMATS[format]
    x = x.astype(jnp.float32)
    if multiplier is not None:
        x *= multiplier
    return layout.encode(
        jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % layout.block_size)])
    )


def _dequantize(
    weight: Array, scale: Array | None, grid: Array | None, format: str, width: int, dtype: np.dtype
) -> Array:
    return weights.values(weight, scale, format, width).astype(dtype)


_quantize_op = Op("quantize", "x: ... n, multiplier:", _quantize)
dequantize_op = Op(
    "dequantize",
    "weight: ... b, scale: ...?, grid: g e",
    _dequantize,
    kernels={"cuda": Kernel(kind=one_kind)},
)


@public
def quantize(x: ArrayLike, format: str, *, implementation: str | None = None) -> QuantizedArray:
    """Packs `x` along its last axis into one of ggml's block formats.

    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and MXFP4 get exactly ggml's bytes. The K and IQ4 formats search
    for scales, and there the two implementations give the same error but not always the same
    bytes. A block that holds NaN or infinity, or needs a scale beyond float16's range, decodes to
    NaN. MXFP4 has no NaN, and gives infinity; in NVFP4 the whole array becomes NaN.

    Args:
        x: [..., n], where n is a multiple of 32; of 256 for the K formats and IQ4_XS; of 16 for
            NVFP4, which also gets a `global_scale` that suits the whole of `x`.
        format: ggml's name, in any letter case. The IQ2 and IQ3 formats can only be read.
        implementation: "xla", "native", or None for the fastest.
    """
    x = lax.stop_gradient(checks.floats("quantize", "x", x))
    layout = formats.find("quantize", format)
    if layout.choose is None:
        raise ValueError(f"quantize: {layout.name} can only be read: it needs an importance matrix")
    multiple = layout.row_multiple or layout.block_size
    if x.ndim == 0 or x.shape[-1] % multiple:
        raise ValueError(
            f"quantize: the last axis of x must be a multiple of {multiple} for {layout.name}, "
            f"got {list(x.shape)}"
        )
    scale = _global_scale(x) if layout.name == "nvfp4" else None
    data = _quantize_op(
        x=x,
        multiplier=None if scale is None else divide(1, scale),
        format=layout.name,
        implementation=implementation,
    )
    scale = None if scale is None else for_each_matrix(scale, x.shape)
    return QuantizedArray(data, scale, layout.name, -x.shape[-1] % layout.block_size)


def _global_scale(x: Array) -> Array:
    """What puts the largest block at the largest block scale; 1 if there is nothing to scale."""
    largest = jnp.max(jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)), initial=0)
    scale = divide(largest, floats.E2M1_MAX * floats.E4M3_MAX)
    scale = jnp.where(scale >= np.finfo(np.float32).tiny, scale, 1)
    return jnp.where(scale < jnp.inf, scale, jnp.nan)  # No block can say that it is not finite.


@public
def dequantize(
    q: QuantizedArray, dtype: DTypeLike = jnp.float32, *, implementation: str | None = None
) -> Array:
    """The values of `q`: in float32 exactly those that ggml decodes, then rounded to `dtype`."""
    q = weights.unwrapped(q)
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"dequantize: q must be a QuantizedArray, got {type(q).__name__}")
    return dequantize_op(
        **weights.arguments(q._in_rows()),
        width=q.shape[-1],
        dtype=checks.float_dtype("dequantize", "dtype", dtype),
        implementation=implementation,
    )
