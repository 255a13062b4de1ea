"""The declaration of an op, from which its behaviour under every transformation follows."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxops._core import dispatch, options, records, sharding, signature
from jaxops._core.dispatch import Call, Kernel, one_kind
from jaxops._core.sharding import Function

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    """Shields jaxops's own arithmetic from the strict modes that its caller may have set."""

    @functools.wraps(function)
    def shielded(*arguments: Any, **keywords: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **keywords)

    return cast(_Function, shielded)


class Op:
    """An op with a plain-JAX reference, and a kernel of the same name on some platforms.

    Args:
        name: The kernel's name in the native modules.
        operands: The array arguments; `signature` explains the notation. The first has rows.
        reference: The specification and the derivative. It takes the operands and the static
            attributes by keyword, and returns an array or a tuple of arrays.
        split: Core dimensions that are independent too, and are cut together among devices, as
            "n k?" for query and KV heads. One with a `?` may be 1, which all devices then share.
            The signature must name the cores of the results that are not `aliases`.
        composed: The reference calls other ops. Where there is no kernel, those use theirs.
        kernels: Each GPU's kernel and its other candidates; the CPU's, if it can do less than the
            reference.
        aliases: The operands that a kernel updates in place, with the result each becomes.
        expanded: The large operands to which the public function adds axes of size 1.
        public_name: The function that errors name, if it is not `name`.
    """

    declared: ClassVar[dict[str, "Op"]] = {}

    def __init__(
        self,
        name: str,
        operands: str,
        reference: Callable[..., Any],
        *,
        split: str = "",
        composed: bool = False,
        kernels: Mapping[str, Kernel] | None = None,
        aliases: Mapping[str, int] | None = None,
        expanded: Sequence[str] = (),
        public_name: str | None = None,
    ) -> None:
        self.name = name
        self.operands = signature.parse(operands)
        self.result_cores = signature.result_cores(operands)
        self.reference = reference
        self.split = tuple(split.split())
        self.composed = composed
        self.kernels = dict(kernels or {})
        self.aliases = dict(aliases or {})
        self.expanded = tuple(expanded)
        self.public_name = public_name or name
        Op.declared[name] = self

    def kernel(self, platform: str) -> Kernel:
        """A GPU kernel becomes a default only by tuning."""
        return self.kernels.get(platform, Kernel(kind=None if platform == "cpu" else one_kind))

    def __call__(self, *, implementation: str | None, **arguments: Any) -> Any:
        """Runs the op. Operands may be None; the other arguments are static attributes."""
        substitutes = (name for kernel in self.kernels.values() for name in kernel.substitutes)
        if implementation not in (known := (None, *options.IMPLEMENTATIONS, *substitutes)):
            choices = f"{', '.join(map(repr, known[:-1]))} or {known[-1]!r}"
            raise ValueError(
                f"{self.public_name}: implementation must be {choices}, got {implementation!r}"
            )
        arrays = {
            operand: arguments[name]
            for name, operand in self.operands.items()
            if arguments.get(name) is not None
        }
        signature.check(self.public_name, arrays)
        # Options are read here, once: transformation rules may run after their block has ended.
        chosen = options.current()
        chosen = dataclasses.replace(chosen, implementation=implementation or chosen.implementation)
        call = Call(
            op=self,
            operands=tuple(arrays),
            attributes=tuple((k, v) for k, v in arguments.items() if k not in self.operands),
            options=chosen,
            insists=implementation not in (None, "xla"),
            record=None if chosen.implementation else records.current(),
        )
        results = _run(call, *arrays.values())
        return results[0] if len(results) == 1 else results


@functools.partial(jax.jit, static_argnums=0)
def _run_reference(call: Call, *arrays: Array) -> tuple[Array, ...]:
    results = call.op.reference(**call.arguments(arrays))
    return tuple(results) if isinstance(results, tuple) else (results,)


@functools.partial(jax.jit, static_argnums=0)
def _run(call: Call, *arrays: Array) -> tuple[Array, ...]:
    def reference_under(chosen: options.Options, record: records.Record | None) -> Function:
        bare = dataclasses.replace(call, options=chosen, insists=False, record=record)

        @public  # Rules call it after the public function has returned.
        def reference(*arrays: Array) -> tuple[Array, ...]:
            with options.exactly(chosen):
                return _run_reference(bare, *arrays)

        return reference

    # Traced once for its shapes, its branch and its derivative, and whatever the options.
    reference = reference_under(options.Options("xla"), None)
    # Bare shapes, since the reference may not accept the operands' shardings as they are.
    shapes = jax.eval_shape(reference, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))
    rank = len(call.operands[0].leading_shape(arrays[0]))
    results = tuple(jax.ShapeDtypeStruct(x.shape[rank:], x.dtype) for x in shapes)
    layout = call.layout(arrays, results)
    arrays = sharding.align(layout, arrays)
    plain = sharding.plainly(reference, layout)
    if call.options.implementation == "xla":
        return plain(*arrays)
    whole = differentiable_like(_mappable(call, plain, results), plain)
    if call.op.composed and (platforms := dispatch.platforms_for_steps(call, results, arrays)):
        steps = sharding.plainly(reference_under(call.options, call.record), layout)
        return lax.platform_dependent(*arrays, default=whole, **dict.fromkeys(platforms, steps))
    return whole(*arrays)


def differentiable_like(function: _Function, reference: _Function) -> _Function:
    """`function`, with the derivatives of `reference`."""

    def rule(arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        # A zero tangent times an infinite operand would be NaN, so those operands stay constants.
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]

        def of_moving(*values: Array) -> tuple[Array, ...]:
            moved = dict(zip(moving, values, strict=True))
            return reference(*(moved.get(i, x) for i, x in enumerate(arrays)))

        points, directions = ([xs[i] for i in moving] for xs in (arrays, tangents))
        results, changes = jax.jvp(of_moving, points, directions)
        return _mapped_alike(results, arrays), changes

    differentiable = jax.custom_jvp(lambda *arrays: _mapped_alike(function(*arrays), arrays))
    differentiable.defjvp(rule, symbolic_zeros=True)
    return cast(_Function, differentiable)


def _mapped_alike(results: Any, arrays: Sequence[Array]) -> Any:
    """The same results, all of which `vmap` maps on their first axis if it maps any of `arrays`.

    JAX takes it on trust that a function and its derivative are mapped alike, and else mixes up
    their axes without a word.
    """
    tracers = [lax.stop_gradient(x) for x in arrays if isinstance(x, jax.core.Tracer)]
    if not tracers:
        return results
    always = _true_for_each(*tracers)
    return jax.tree.map(lambda y: lax.select(always, y, y), results)


@custom_vmap
def _true_for_each(*arrays: Array) -> Array:
    return jnp.ones((), bool)


@_true_for_each.def_vmap
def _(size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[Array, bool]:
    return jnp.broadcast_to(_true_for_each(*arrays), (size,)), True


def _mappable(call: Call, reference: Function, results: dispatch.Cores) -> Function:
    """The op, for which `vmap` only adds a row dimension: one call, and no weight is copied."""

    @custom_vmap
    def mappable(*arrays: Array) -> tuple[Array, ...]:
        return dispatch.staged(call, reference, results, arrays)

    @mappable.def_vmap
    def rule(size: int, mapped: Sequence[bool], *arrays: Array) -> Any:
        rank = len(call.operands[0].leading_shape(arrays[0])) - mapped[0]
        lifted, padding = [], []
        for operand, x, is_mapped in zip(call.operands, arrays, mapped, strict=True):
            if operand.per_row and not is_mapped:
                x, is_mapped = jnp.broadcast_to(x, (size, *x.shape)), True
            # Leading dimensions line up on the right, so a mapped one may need ones after it.
            ones = range(1, rank + 2 - len(operand.leading_shape(x))) if is_mapped else None
            lifted.append(x if ones is None else lax.expand_dims(x, ones))
            padding.append(ones)

        def mapped_reference(*arrays: Array) -> tuple[Array, ...]:
            pairs = zip(arrays, padding, strict=True)
            unpadded = (x if ones is None else lax.squeeze(x, ones) for x, ones in pairs)
            in_axes = tuple(None if ones is None else 0 for ones in padding)
            return jax.vmap(reference, in_axes)(*unpadded)

        aligned = sharding.align(call.layout(lifted, results), lifted)
        return _mappable(call, mapped_reference, results)(*aligned), (True,) * len(results)

    return mappable
