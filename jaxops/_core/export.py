"""What `jax.export` needs: pytrees that it can serialise, and care with symbolic sizes.

A symbolic size takes arithmetic, `==`, and `jax.core.min_dim` and `max_dim`. `len`, `range`, `min`
and most uses of `<` raise. `==` is true only if it holds for every value.
"""

import ast
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, export
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jaxops._core import native

_Class = TypeVar("_Class", bound=type)


def load_kernels() -> None:
    """Registers the kernels with XLA, for a process that runs an exported program which has them.

    Calling an op does this by itself. It starts JAX's backends.
    """
    for platform in native.PLATFORMS:
        native.backend(platform)


def export_checks() -> list[export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts the kernels, and no other call.

    Such a program runs only beside the same version of jaxops, after `load_kernels()`.
    """
    backends = map(native.backend, native.PLATFORMS)
    kernels = set().union(*(backend.kernels | backend.backward for backend in backends))
    return [export.DisabledSafetyCheck.custom_call(native.target(name)) for name in sorted(kernels)]


def exportable(cls: _Class) -> _Class:
    """Registers a dataclass as a pytree. Its static fields must be Python literals.

    Exported programs hold the name of the class, and its fields in their order.
    """
    return export.register_pytree_node_serialization(  # type: ignore[return-value]
        jax.tree_util.register_dataclass(cls),
        serialized_name=f"jaxops.{cls.__name__}",
        serialize_auxdata=lambda static: repr(static).encode(),
        deserialize_auxdata=lambda data: ast.literal_eval(data.decode()),
    )


def is_symbolic(*sizes: Any) -> bool:
    return any(map(export.is_symbolic_dim, sizes))


def at_most(size: Any, limit: Any) -> bool:
    """`size <= limit`, and False where that depends on the value of a symbolic size."""
    try:
        return bool(size <= limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def positive(size: Any) -> Any:
    """A size that is at least 1, in a form that shows JAX so, as `scan` needs of its length."""
    return jax.core.max_dim(size, 1)


def _lower_either(context: Any, *values: Any, usual: ClosedJaxpr, exported: ClosedJaxpr) -> Any:
    chosen = exported if context.module_context.lowering_parameters.for_export else usual
    return mlir.lower_fun(jaxpr_as_fun(chosen))(context, *values)


_either = Primitive("jaxops_unless_exported")
_either.multiple_results = True
_either.def_impl(lambda *arrays, usual, exported: jaxpr_as_fun(usual)(*arrays))
_either.def_abstract_eval(lambda *arrays, usual, exported: usual.out_avals)
mlir.register_lowering(_either, _lower_either)


def unless_exported(
    usual: Callable[..., Any], exported: Callable[..., Any], *arrays: Array
) -> tuple[Array, ...]:
    """`usual(*arrays)`, but in an exported program `exported(*arrays)`. It has no derivative."""
    first, second = (jax.make_jaxpr(function)(*arrays) for function in (usual, exported))
    return tuple(_either.bind(*arrays, usual=first, exported=second))
