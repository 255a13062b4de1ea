"""The declaration of an op, from which its behaviour under every transformation follows."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._core import derivatives, dispatch, options, records, sharding, signature
from jaxops._core.dispatch import Call, Kernel, one_kind
from jaxops._core.sharding import Function

if TYPE_CHECKING:
    from jaxops._core.backward import Backward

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
        backward: Its backward kernel.
        replay: For a kernel that may choose otherwise than the reference. It gives the results
            again, from the `results` and the reference's arguments, and is the derivative.
        forward: The op of which this one is the backward pass.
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
        backward: "Backward | None" = None,
        replay: Callable[..., tuple[Array, ...]] | None = None,
        forward: "Op | None" = None,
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
        self.backward, self.replay, self.forward = backward, replay, forward
        self.unread: tuple[str, ...] = ()  # Operands that only give the reference their shapes.
        if forward is None:
            Op.declared[name] = self

    def cores_of_results(self, present: Sequence[str]) -> list[tuple[str, ...]]:
        """As the signature names them, for a call with these operands."""
        cores = list(self.result_cores)
        for index, name in sorted((i, name) for name, i in self.aliases.items() if name in present):
            cores.insert(index, self.operands[name].core)
        return cores

    def result_types(
        self, call: Call, arrays: Sequence[Array], reference: Function
    ) -> dispatch.Cores:
        # Bare shapes, since the reference may not accept the operands' shardings as they are.
        bare = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        rank = len(call.operands[0].leading_shape(arrays[0]))
        results = jax.eval_shape(reference, *bare)
        return tuple(jax.ShapeDtypeStruct(y.shape[rank:], y.dtype) for y in results)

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
        results = run(call, *arrays.values())
        return results[0] if len(results) == 1 else results


@functools.partial(jax.jit, static_argnums=0)
def _run_reference(call: Call, *arrays: Array) -> tuple[Array, ...]:
    results = call.op.reference(**call.arguments(arrays))
    return tuple(results) if isinstance(results, tuple) else (results,)


@functools.partial(jax.jit, static_argnums=0)
def run(call: Call, *arrays: Array) -> tuple[Array, ...]:
    def reference_under(chosen: options.Options, record: records.Record | None) -> Function:
        bare = dataclasses.replace(call, options=chosen, insists=False, record=record)

        @public  # Rules call it after the public function has returned.
        def reference(*arrays: Array) -> tuple[Array, ...]:
            with options.exactly(chosen):
                return _run_reference(bare, *arrays)

        return reference

    # Traced once for its shapes, its branch and its derivative, and whatever the options.
    reference = reference_under(options.Options("xla"), None)
    results = call.op.result_types(call, arrays, reference)
    layout = call.layout(arrays, results)
    arrays = sharding.align(layout, arrays)
    plain = sharding.plainly(reference, layout)
    if call.options.implementation == "xla":
        return plain(*arrays)
    steps = plain
    if call.op.composed:
        steps = sharding.plainly(reference_under(call.options, call.record), layout)
    whole = derivatives.with_rule(_mappable(call, plain, results), _rule(call, steps, layout))
    if call.op.composed and (platforms := dispatch.platforms_for_steps(call, results, arrays)):
        return lax.platform_dependent(*arrays, default=whole, **dict.fromkeys(platforms, steps))
    return whole(*arrays)


def _rule(call: Call, reference: Function, layout: sharding.Layout) -> derivatives.Rule:
    """The results stay the kernel's, so that a value is the same under `grad` as outside it."""
    if call.op.backward:
        return call.op.backward.rule(call, reference)

    @public
    def replayed(*arrays: Array) -> tuple[Array, ...]:
        assert call.op.replay
        count = len(call.operands)
        return call.op.replay(arrays[count:], **call.arguments(arrays[:count]))

    def differentiated(function: Function, arrays: Sequence[Array], tangents: Any) -> Any:
        results = function(*arrays)
        if call.op.replay is None:
            return results, derivatives.jvp(reference, arrays, tangents)[1]
        replay = sharding.plainly(replayed, layout.given_results())
        constants = [None] * len(results)
        return results, derivatives.jvp(replay, [*arrays, *results], [*tangents, *constants])[1]

    return differentiated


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
