"""The ops on dense and packed weights, and NVFP4."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import native
from jaxops._core.dispatch import Kernel
from jaxops._ops import embed, expert_linear, linear, nvfp4, quantize

_FEW_TOKENS = 16  # For each matrix. With more, tensor cores make up for decoding it first.


def _tokens(x: Array) -> int:
    return math.prod(x.shape[:-1])


def _scratch(x: Array, **_: Any) -> int:
    return native.scratch_bytes("cuda", "linear", rows=_tokens(x), width=x.shape[-1])


def _linear_wins(x: Array, weight: Array, format: str | None, exact: bool, **_: Any) -> bool:
    return format is not None and _tokens(x) <= _FEW_TOKENS * math.prod(weight.shape[:-2])


def _experts_win(x: Array, weight: Array, **_: Any) -> bool:
    return _tokens(x) <= _FEW_TOKENS * math.prod(weight.shape[:-2])


def _decoded_product(x: Array, exact: bool, **weight: Any) -> Array:
    """Decodes the matrix for XLA's product: in bfloat16 or TensorFloat-32, unless `exact`."""
    dtype = jnp.dtype(jnp.bfloat16 if x.dtype == jnp.bfloat16 and not exact else jnp.float32)
    matrix = quantize._dequantize_op(
        **weight, width=x.shape[-1], dtype=dtype, implementation="native"
    )
    precision = lax.Precision.HIGHEST if exact else lax.Precision.HIGH
    last_axes = (((x.ndim - 1,), (1,)), ((), ()))
    return lax.dot_general(x.astype(dtype), matrix, last_axes, precision, "float32").astype(x.dtype)


def _linear_substitute(
    weight: Array, scale: Array | None, format: str | None, **_: Any
) -> Callable[..., Array] | None:
    one_matrix = weight.ndim == 2 and (scale is None or scale.ndim == 1)
    return _decoded_product if format is not None and one_matrix else None


CUDA = {
    linear._op: Kernel(preferred=_linear_wins, substitute=_linear_substitute, scratch=_scratch),
    expert_linear._op: Kernel(preferred=_experts_win, scratch=_scratch),
    embed._op: Kernel(preferred=lambda format, **_: format is not None),
    quantize._dequantize_op: Kernel(),
    nvfp4._quantize_op: Kernel(),
    nvfp4._dequantize_op: Kernel(),
}
