"""Arrays that take no memory until they are written."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import native, options


def unwritten(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Any bits at all on a CPU with kernels, where `lax.empty` writes zeros. Elsewhere, zeros.

    On a mesh, call it inside `shard_map`, or each device copies its shard out of a whole one.
    """
    return _unwritten(jax.ShapeDtypeStruct(shape, dtype))


@functools.partial(jax.jit, static_argnums=0)
def _unwritten(result: jax.ShapeDtypeStruct) -> Array:
    zeros = functools.partial(jnp.zeros, result.shape, result.dtype)
    is_plain = options.current().implementation == "xla"
    if is_plain or native.UNWRITTEN not in native.backend("cpu").helpers:
        return zeros()
    # XLA merges equal calls only if they have operands.
    call = jax.ffi.ffi_call(native.target(native.UNWRITTEN), result)
    attributes = {"kernel": native.UNWRITTEN, "operands": "", "threads": 1, "isa": ""}
    return lax.platform_dependent(cpu=functools.partial(call, **attributes), default=zeros)
