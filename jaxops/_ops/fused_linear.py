"""`linear`, with the small steps that surround it in a decoder, as one call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.op import Op, public
from jaxops._ops import linear
from jaxops._ops.rms_norm import rms_norm
from jaxops._quant import weights

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def _activated(x: Array, activation: str, gated: bool) -> Array:
    function, wide = _ACTIVATIONS[activation], x.astype(checks.sum_dtype(x))
    if not gated:
        return function(wide).astype(x.dtype)
    gate, values = jnp.split(wide, 2, axis=-1)
    return (values * function(gate)).astype(x.dtype)


def _reference(
    x: Array,
    activation: str | None,
    gated: bool,
    norm: Array | None,
    eps: float,
    residual: Array | None,
    factor: float,
    where: Array | None,
    **product: Any,
) -> Array:
    if where is not None:
        # Or NaN would reach the weights' gradients. Zeros would make it, in a norm with no eps.
        x = jnp.where(where[..., None], x, 1)
    if activation is not None:
        x = _activated(x, activation, gated)
    if norm is not None:
        x = rms_norm(x, norm, eps=eps)
    y = linear.op(x=x, **product, implementation=None)
    scaled = factor * y.astype(checks.sum_dtype(y))
    y = scaled.astype(y.dtype) if residual is None else (residual + scaled).astype(residual.dtype)
    return y if where is None else jnp.where(where[..., None], y, 0)


_op = Op(
    "fused_linear",
    f"x: ... i, {weights.MATRIX}, bias: o, norm: in, residual: ... o, where: ... -> o",
    _reference,
    split=weights.OUTPUT_ROWS,
    composed=True,
)


@public
def fused_linear(
    x: ArrayLike,
    weight: weights.Weight,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    residual: ArrayLike | None = None,
    factor: float = 1.0,
    where: ArrayLike | None = None,
    exact: bool = False,
    exact_gradient: bool = True,
    implementation: str | None = None,
) -> Array:
    """`residual + factor * linear(rms_norm(activation(x), norm), weight, bias)`.

    Steps that are None are left out. On a CPU it is one kernel, which keeps float32 between the
    steps and passes over memory once. Elsewhere the steps run one by one, each on its own kernel
    and rounded to the dtype of `x`.

    Args:
        x: [..., in], or [..., 2 * in] if `gated`.
        weight: [out, in], quantised or of any float dtype.
        bias: [out].
        activation: "silu", "gelu", "gelu_tanh" (its approximation), or "relu2" (ReLU, squared).
        gated: `x` is a gate and then the values, side by side, and the activation gives
            `activation(gate) * values`. Concatenated gate and up weights produce such an `x`.
        norm: [in], the weight of an RMS norm.
        eps: That norm's.
        residual: [..., out]. The result has its dtype, or without one, that of `x`.
        factor: A Python number.
        where: Booleans, [...]. Rows where it is False give zeros, whatever `x` and `residual` hold
            there, and the CPU's kernel skips them.
        exact: As for `linear`.
        exact_gradient: If it and `exact` are False, a kernel may round the cotangent and a
            quantised or 16-bit weight to int16. That is faster, and changes the gradient of `x` by
            about 4e-4 of its norm.
        implementation: "xla", "native", or None for the fastest.
    """
    op = "fused_linear"
    x, matrix = checks.floats(op, "x", x), weights.checked(op, weight, "out, in")
    if activation not in (None, *_ACTIVATIONS):
        names = ", ".join(map(repr, _ACTIVATIONS))
        raise ValueError(f"{op}: activation must be None or one of {names}, got {activation!r}")
    if gated and activation is None:
        raise ValueError(f"{op}: gated=True needs an activation, such as 'silu'")
    where = None if where is None else checks.array(op, "where", where)
    if where is not None and where.dtype != bool:
        raise TypeError(f"{op}: where must hold booleans, got {where.dtype}")
    out, width = matrix.shape
    linear.check_width(op, x, matrix.shape, gated=bool(gated))
    return _op(
        x=x,
        **weights.arguments(matrix),
        bias=linear.checked_bias(op, bias, out),
        activation=activation,
        gated=bool(gated),
        norm=linear.optional_floats(op, "norm", norm, (width,)),
        eps=checks.static_float(op, "eps", eps),
        residual=linear.optional_floats(op, "residual", residual, (*x.shape[:-1], out)),
        factor=checks.static_float(op, "factor", factor),
        where=where,
        exact=bool(exact),
        exact_gradient=bool(exact_gradient),
        implementation=implementation,
    )
