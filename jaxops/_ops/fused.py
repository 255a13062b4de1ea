"""Runs of a decoder's ops as one call each. They are private, and only the CPU has their kernels.

There, a small op between two products costs more in its call than in its work, and leaves the other
threads idle. Each is defined by public ops, which elsewhere run one by one, on their own kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core import native, options
from jaxops._core.dispatch import Kernel
from jaxops._core.op import Op
from jaxops._ops import kv_cache
from jaxops._ops.embed import embed
from jaxops._ops.embed import reference as embed_reference
from jaxops._ops.expert_linear import expert_linear
from jaxops._ops.expert_linear import reference as expert_linear_reference
from jaxops._ops.kv_cache import KVCache
from jaxops._ops.linear import linear
from jaxops._ops.linear import reference as linear_reference
from jaxops._ops.rms_norm import rms_norm
from jaxops._ops.rope import rope
from jaxops._quant import weights
from jaxops._quant.array import QuantizedArray
from jaxops._quant.banded import Banded


def fuses() -> bool:
    """It only decides the speed: either form is right on any device."""
    return jax.default_backend() == "cpu"


def runs_on_kernels() -> bool:
    """Whether a model will run on the CPU's kernels, which alone gain from a `Banded` weight."""
    plain = options.current().implementation == "xla"
    return fuses() and not plain and "project" in native.backend("cpu").kernels


def _only_float32(*names: str) -> dict[str, Kernel]:
    def misfit(**arguments: Any) -> str | None:
        dtypes = {arguments[name].dtype.name for name in names if arguments[name] is not None}
        return None if dtypes == {"float32"} else "its kernel takes only float32 activations"

    return {"cpu": Kernel(misfit=misfit)}


def _in_rows(weight: Array | QuantizedArray | Banded) -> Array | QuantizedArray:
    return weight.in_rows() if isinstance(weight, Banded) else weight


def _arguments(weight: Array | QuantizedArray | Banded) -> dict[str, Any]:
    if isinstance(weight, Banded):
        return weights.arguments(weight.as_it_lies()) | {"banded": True}
    return weights.arguments(weight) | {"banded": False}


def _gate(x: Array) -> Array:
    gate, values = jnp.split(x, 2, axis=-1)
    return values * jax.nn.silu(gate)


_look_up = Op(
    "look_up",
    "ids: ..., weight: v b, scale: v?, grid: g e",
    functools.partial(embed_reference, dtype=jnp.float32, banded=True),
)


@jax.jit  # Called eagerly, reshaping the bands would copy them.
def look_up(table: Array | QuantizedArray | Banded, ids: Array) -> Array:
    """`embed`, for a table that may lie in bands."""
    if not isinstance(table, Banded):
        return embed(table, ids)
    arguments = weights.arguments(table.as_it_lies())
    return _look_up(ids=ids, **arguments, width=table.shape[-1], implementation=None)


def _project_in_steps(
    product: Callable[[Array], Array],
    x: Array,
    gated: bool,
    norm: Array | None,
    eps: float,
    residual: Array | None,
    factor: float,
) -> Array:
    x = _gate(x) if gated else x
    y = product(x if norm is None else rms_norm(x, norm, eps=eps))
    return y if residual is None else residual + factor * y


def _project_reference(
    weight: Array, scale: Array | None, grid: object, format: str | None, banded: bool, **steps: Any
) -> Array:
    product = functools.partial(
        linear_reference, weight=weight, scale=scale, format=format, banded=banded
    )
    return _project_in_steps(product, **steps)


_project = Op(
    "project",
    "x: ... i, weight: o b, scale: o?, grid: g e, norm: n, residual: ... o",
    _project_reference,
    kernels=_only_float32("x", "residual"),
)


@jax.jit(static_argnames=("gated", "eps", "factor"))
def project(
    x: Array,
    weight: Array | QuantizedArray | Banded,
    *,
    gated: bool = False,
    norm: Array | None = None,
    eps: float = 0.0,
    residual: Array | None = None,
    factor: float = 1.0,
) -> Array:
    """`residual + factor * linear(rms_norm(x, norm), weight)`, less the steps that are None.

    A `gated` x is a gate and then the values, and stands for `silu(gate) * values`.
    """
    steps: dict[str, Any] = {"x": x, "gated": gated, "norm": norm, "eps": float(eps)}
    steps |= {"residual": residual, "factor": float(factor)}
    if not fuses():
        return _project_in_steps(functools.partial(linear, weight=_in_rows(weight)), **steps)
    return _project(**steps, **_arguments(weight), implementation=None)


def _expert_rows(x: Array, experts: Array, gated: bool) -> Array:
    x = _gate(x) if gated else x
    return jnp.broadcast_to(x, (*experts.shape, x.shape[-1]))


def _expert_project_reference(x: Array, experts: Array, gated: bool, **weight: Any) -> Array:
    return expert_linear_reference(_expert_rows(x, experts, gated), experts, **weight)


_expert_project = Op(
    "expert_project",
    "experts: ..., x: ...? i, weight: n o b, scale: n? o?, grid: g e",
    _expert_project_reference,
    kernels=_only_float32("x"),
)


def expert_project(
    x: Array, weight: Array | QuantizedArray | Banded, experts: Array, *, gated: bool = False
) -> Array:
    """`expert_linear` of an `x` that broadcasts to the experts, and may be gated as above."""
    if not fuses():
        return expert_linear(_expert_rows(x, experts, gated), _in_rows(weight), experts)
    arguments = _arguments(weight)
    return _expert_project(experts=experts, x=x, gated=gated, **arguments, implementation=None)


def _rope_append_in_steps(
    cache: KVCache,
    qkv: Array,
    positions: Array,
    frequencies: Array,
    lengths: Array | None,
    query_norm: Array | None,
    key_norm: Array | None,
    eps: float,
) -> tuple[Array, KVCache]:
    def turned(x: Array, norm: Array | None) -> Array:
        x = x if norm is None else rms_norm(x, norm, eps=eps)
        return rope(x, positions, frequencies) if frequencies.size else x

    kv_heads, _, size = cache._key.shape[-3:]
    count = qkv.shape[-1] // size
    heads = qkv.reshape(*qkv.shape[:-1], count, size)
    query, key, value = jnp.split(heads, [count - 2 * kv_heads, count - kv_heads], axis=-2)
    return turned(query, query_norm), cache.append(turned(key, key_norm), value, lengths)


def _rope_append_reference(**arguments: Any) -> tuple[Array, ...]:
    cache = KVCache(*(arguments.pop(name) for name in kv_cache.STATE))
    query, cache = _rope_append_in_steps(cache, **arguments)
    return *jax.tree.leaves(cache), query


_rope_append = Op(
    "rope_append",
    f"{kv_cache.STATE_OPERANDS}, qkv: ... t w, positions: ... t, frequencies: f, lengths: ...?,"
    "query_norm: d, key_norm: d",
    _rope_append_reference,
    kernels=_only_float32("qkv"),
    aliases=kv_cache.ALIASES,
)


def rope_append(
    cache: KVCache,
    qkv: Array,
    positions: Array,
    frequencies: Array,
    lengths: Array | None,
    query_norm: Array | None = None,
    key_norm: Array | None = None,
    eps: float = 0.0,
) -> tuple[Array, KVCache]:
    """Splits `qkv` [B, T, heads * size] into heads, and norms and turns the queries and keys.

    Returns the queries, and the cache with the keys and values appended.
    """
    steps: dict[str, Any] = {"qkv": qkv, "positions": positions, "frequencies": frequencies}
    steps |= {"lengths": lengths, "query_norm": query_norm, "key_norm": key_norm, "eps": float(eps)}
    if not fuses() or cache.dtype == jnp.int8:
        return _rope_append_in_steps(cache, **steps)
    *state, query = _rope_append(
        **cache._operands(),
        filled=cache.lengths,
        overflowed=cache.overflowed,
        **steps,
        implementation=None,
    )
    return query, KVCache(*state)
