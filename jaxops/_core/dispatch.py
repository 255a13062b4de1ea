"""Chooses between an op's kernel and its reference on each platform, and calls the kernel."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._core import native, sharding
from jaxops._core.export import is_symbolic
from jaxops._core.options import Options
from jaxops._core.records import Record
from jaxops._core.sharding import SPLIT, Dims, Function, Layout
from jaxops._core.signature import Operand, Shape

if TYPE_CHECKING:
    from jaxops._core.op import Op

Cores = tuple[jax.ShapeDtypeStruct, ...]  # The results' types, without their rows.


@dataclasses.dataclass(frozen=True)
class Substitute:
    """A way to run an op through another library or op. Each takes the reference's arguments."""

    function: Callable[..., Any]
    misfit: Callable[..., str | None]
    differentiable: Callable[..., Any] | None = None  # For a backward pass, if `function` is not.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What one platform's kernel can do. Each function takes the reference's arguments.

    Attributes:
        misfit: Why the kernel cannot run this call, or None if it can.
        kind: Names a set of calls for which `tune` makes one choice among the kernel, its
            `substitutes` and the reference. With None, the kernel is always the default.
        scratch: The bytes of working memory it needs, which it gets as a last result.
        float64: Whether it takes float64 operands.
        adapt: The arguments that it takes instead, where those differ.
    """

    misfit: Callable[..., str | None] = lambda **_: None
    kind: Callable[..., str] | None = None
    substitutes: Mapping[str, Substitute] = dataclasses.field(default_factory=dict)
    scratch: Callable[..., int] | None = None
    float64: bool = False
    adapt: Callable[..., dict[str, Any]] | None = None


def one_kind(**_: Any) -> str:
    return "all"


def few_or_many(rows: int) -> str:
    """Up to some, rows leave most of a GPU idle unless each is split."""
    return "few rows" if rows <= 16 else "many rows"


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything about one use of an op that is known without its arrays."""

    op: "Op"
    operands: tuple[Operand, ...]
    attributes: tuple[tuple[str, Any], ...]
    options: Options
    insists: bool  # The caller named this op's implementation, and not that of ops in general.
    record: Record | None  # Only where the choice is left to jaxops.

    def arguments(self, arrays: Sequence[Array]) -> dict[str, Any]:
        present = {operand.name: x for operand, x in zip(self.operands, arrays, strict=True)}
        return dict.fromkeys(self.op.operands) | present | dict(self.attributes)

    def layout(self, arrays: Sequence[Array], results: Cores) -> Layout:
        rows, split = self.operands[0].leading_shape(arrays[0]), self.op.split

        def dims(core: Sequence[str], shape: Shape) -> Dims:
            leading = len(shape) - len(core)
            numbered = enumerate(shape[:leading], len(rows) - leading)
            named = zip(core, shape[leading:], strict=True)
            return (
                *(i if size == rows[i] else None for i, size in numbered),
                *(SPLIT if _splits(name, size, split) else None for name, size in named),
            )

        cores = self.op.cores_of_results([operand.name for operand in self.operands])
        cores = cores[: len(results)] if split else [("",) * result.ndim for result in results]
        shapes = [rows + result.shape for result in results]
        return Layout(
            tuple(dims(o.core, x.shape) for o, x in zip(self.operands, arrays, strict=True)),
            tuple(map(dims, cores, shapes)),
            (*(x.shape for x in arrays), *shapes),
            sums=self.op.forward is not None,
        )


def _splits(dim: str, size: int, split: Sequence[str]) -> bool:
    name = dim.rstrip("?")
    may_be_shared = name != dim or name not in split
    return (name in split or f"{name}?" in split) and not (may_be_shared and size == 1)


def platforms_for_steps(call: Call, results: Cores, arrays: Sequence[Array]) -> list[str]:
    """Where a composed op has no kernel to run, but the ops that it is made of may."""
    platforms = (name for name in native.PLATFORMS if native.backend(name).kernels)
    return [name for name in platforms if _obstacle(call, name, "native", results, arrays)]


def staged(
    call: Call, reference: Function, results: Cores, arrays: Sequence[Array]
) -> tuple[Array, ...]:
    """Stages a branch per platform; lowering keeps the one that the program is compiled for."""
    branches = {
        platform: function
        for platform in native.PLATFORMS
        if (function := _branch(call, platform, reference, results, arrays))
    }
    default = reference
    if call.insists:
        default = _refusing(call, "it has no kernel for this platform", reference)
    if not branches:
        return default(*arrays)
    return lax.platform_dependent(*arrays, default=default, **branches)


def _branch(
    call: Call, platform: str, reference: Function, results: Cores, arrays: Sequence[Array]
) -> Function | None:
    """The first candidate that fits, or a refusal if that was asked for. None is the reference."""
    backend = native.backend(platform)
    for candidate in _candidates(call, platform, arrays):
        obstacle = _obstacle(call, platform, candidate, results, arrays)
        if obstacle is None:
            layout = call.layout(arrays, results)
            function = _function(call, platform, candidate, layout, results)
            devices = jax.device_count(platform) if native.devices(platform) else 0
            return sharding.per_device(function, reference, layout, devices)
        # Forcing kernels in general spares an op that has none, but not a missing module.
        is_spared = not (call.insists or backend.problem or call.op.name in backend.kernels)
        if call.options.implementation and not (is_spared or call.op.forward):
            return _refusing(call, obstacle, reference)
    return None


def _candidates(call: Call, platform: str, arrays: Sequence[Array]) -> list[str]:
    kind = call.op.kernel(platform).kind
    if call.record is None or kind is None:
        return [call.options.implementation or "native"]
    if _has_symbolic_sizes(arrays):  # Tuning says nothing of all sizes at once.
        return []
    tuned = call.op.forward or call.op
    return call.record.candidates(platform, tuned.name, kind(**call.arguments(arrays)))


def _obstacle(
    call: Call, platform: str, candidate: str, results: Cores, arrays: Sequence[Array]
) -> str | None:
    kernel, backend = call.op.kernel(platform), native.backend(platform)
    if candidate != "native" and candidate not in kernel.substitutes:
        return f"it is not for {platform}"
    if candidate == "native" and call.op.name not in backend.kernels | backend.backward:
        return backend.problem or f"it has no {platform} kernel"
    dtypes = [x.dtype for x in arrays] + [core.dtype for core in results]
    if not kernel.float64 and jnp.dtype("float64") in dtypes:
        return "float64 runs on 'xla' only"
    if kernel.scratch and _has_symbolic_sizes(arrays):
        return "its working memory depends on a symbolic size"
    try:
        return kernel.substitutes.get(candidate, kernel).misfit(**call.arguments(arrays))
    except jax.errors.InconclusiveDimensionOperation as error:
        return f"a symbolic size may not fit it. {str(error).splitlines()[0]}"


def _has_symbolic_sizes(arrays: Sequence[Array]) -> bool:
    return any(is_symbolic(*x.shape) for x in arrays)


def _function(
    call: Call, platform: str, candidate: str, layout: Layout, results: Cores
) -> Function:
    kernel = call.op.kernel(platform)

    def on_one_device(*arrays: Array) -> tuple[Array, ...]:
        arguments = call.arguments(arrays)
        if kernel.adapt:
            arguments = kernel.adapt(**arguments)
        if candidate == "native":
            pairs = zip(layout.result_shapes(arrays), results, strict=True)
            types = [jax.ShapeDtypeStruct(shape, core.dtype) for shape, core in pairs]
            outputs = _ffi_call(call, platform, arguments, types)
        else:
            outputs = jax.tree.leaves(kernel.substitutes[candidate].function(**arguments))
        return layout.typed(outputs, layout.results, arrays)

    # The jit keeps constants from custom_partitioning, which takes none.
    return jax.jit(on_one_device) if kernel.adapt or candidate != "native" else on_one_device


def _attribute(value: Any) -> int | float | str:
    """Handlers read int64, float64 and strings."""
    if isinstance(value, np.dtype):
        return value.name
    return int(value) if isinstance(value, bool) else value


def _expanded_layout(x: Array) -> list[int] | None:
    """Row-major in memory, but with the axes of size 1 first, as XLA's CPU reshape puts them.

    XLA copies bfloat16 between two layouts even if they differ in those axes alone.
    """
    if x.dtype != jnp.bfloat16:
        return None
    return sorted(range(x.ndim), key=lambda axis: x.shape[axis] != 1)


def _ffi_call(
    call: Call, platform: str, arguments: Mapping[str, Any], results: list[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    op, given = call.op, {name: value for name, value in arguments.items() if value is not None}
    arrays = {name: given.pop(name) for name in op.operands if name in given}
    arrays = {name: x for name, x in arrays.items() if name not in op.unread}
    aliases = {i: op.aliases[name] for i, name in enumerate(arrays) if name in op.aliases}
    attributes = {name: _attribute(value) for name, value in given.items()}
    attributes |= {"kernel": op.name, "operands": ",".join(arrays)}
    if platform == "cpu":
        attributes |= {"threads": call.options.threads, "isa": call.options.isa or ""}
    scratch = call.op.kernel(platform).scratch
    spare = [jax.ShapeDtypeStruct((scratch(**arguments),), np.uint8)] if scratch else []
    expanded = op.expanded if platform == "cpu" else ()
    layouts = [_expanded_layout(x) if name in expanded else None for name, x in arrays.items()]
    kernel = jax.ffi.ffi_call(
        native.target(op.name), results + spare, input_layouts=layouts, input_output_aliases=aliases
    )
    return kernel(*arrays.values(), **attributes)[: len(results)]


def _raise_while_lowering(context: Any, x: Any, *, message: str) -> NoReturn:
    raise ValueError(message)


_refuse = Primitive("jaxops_refuse")
_refuse.def_abstract_eval(lambda x, *, message: x)
mlir.register_lowering(_refuse, _raise_while_lowering)


def _refusing(call: Call, reason: str, reference: Function) -> Function:
    """A branch that raises if it is compiled: only then is the platform known."""
    name = call.options.implementation
    message = f"{call.op.public_name}: implementation={name!r} cannot run: {reason}"
    return lambda *arrays: tuple(_refuse.bind(y, message=message) for y in reference(*arrays))
