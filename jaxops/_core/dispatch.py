"""Chooses between an op's kernel and its reference on each platform, and calls the kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._core import native, sharding
from jaxops._core.options import Options
from jaxops._core.sharding import Function, Layout
from jaxops._core.signature import Operand

if TYPE_CHECKING:
    from jaxops._core.op import Op

Cores = tuple[jax.ShapeDtypeStruct, ...]  # The results' types, without their rows.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What one platform's kernel can do. Each function takes the reference's arguments.

    Attributes:
        misfit: Why the kernel cannot run this call, or None if it can.
        preferred: Whether it beats the reference here, and so is the default. None until it has
            been measured on such hardware.
        substitute: Where it is not preferred, a function that beats the reference, or None.
        scratch: The bytes of working memory it needs, which it gets as a last result.
        float64: Whether it takes float64 operands.
    """

    misfit: Callable[..., str | None] = lambda **_: None
    preferred: Callable[..., bool] | None = lambda **_: True
    substitute: Callable[..., Callable[..., Array] | None] = lambda **_: None
    scratch: Callable[..., int] | None = None
    float64: bool = False


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything about one use of an op that is known without its arrays."""

    op: "Op"
    operands: tuple[Operand, ...]
    attributes: tuple[tuple[str, Any], ...]
    options: Options
    insists: bool  # The caller asked for this op's kernel, not for kernels in general.

    def arguments(self, arrays: Sequence[Array]) -> dict[str, Any]:
        present = {operand.name: x for operand, x in zip(self.operands, arrays, strict=True)}
        return dict.fromkeys(self.op.operands) | present | dict(self.attributes)

    def layout(self, arrays: Sequence[Array], results: Cores) -> Layout:
        return Layout.of(self.operands, arrays, [core.shape for core in results])

    def kernel(self, platform: str) -> Kernel:
        return self.op.kernel(platform)


def by_platform(
    call: Call, reference: Function, results: Cores, arrays: Sequence[Array]
) -> tuple[Array, ...]:
    """Stages a branch per platform; lowering keeps the one that the program is compiled for."""
    forced = call.options.implementation == "native"
    branches: dict[str, Function] = {}
    refusals: dict[str, str] = {}
    for platform in native.PLATFORMS:
        backend = native.backend(platform)
        if call.op.name not in backend.kernels:
            # Forcing kernels in general spares an op that has none, but not a missing module.
            if call.insists or (forced and backend.problem):
                refusals[platform] = backend.problem or f"it has no {platform} kernel"
        elif misfit := _misfit(call, platform, results, arrays):
            if forced:
                refusals[platform] = misfit
        elif function := _fastest(call, platform, results, arrays):
            layout, devices = call.layout(arrays, results), jax.device_count(platform)
            branches[platform] = sharding.per_device(function, reference, layout, devices)
    default = reference
    if call.insists:
        default = _refusing(call, "it has no kernel for this platform", reference)
    branches |= {name: _refusing(call, reason, reference) for name, reason in refusals.items()}
    if not branches:
        return reference(*arrays)
    return lax.platform_dependent(*arrays, default=default, **branches)


def _misfit(call: Call, platform: str, results: Cores, arrays: Sequence[Array]) -> str | None:
    kernel = call.kernel(platform)
    dtypes = [x.dtype for x in arrays] + [core.dtype for core in results]
    if not kernel.float64 and jnp.dtype("float64") in dtypes:
        return "float64 runs on 'xla' only"
    return kernel.misfit(**call.arguments(arrays))


def _fastest(call: Call, platform: str, results: Cores, arrays: Sequence[Array]) -> Function | None:
    """What runs a call that the kernel fits, unless that is the reference."""
    kernel, arguments = call.kernel(platform), call.arguments(arrays)
    preferred = kernel.preferred is not None and kernel.preferred(**arguments)
    if preferred or call.options.implementation == "native":
        return _ffi_call(call, platform, results)
    if substitute := kernel.substitute(**arguments):
        # The jit keeps its constants from custom_partitioning, which takes none.
        return jax.jit(
            lambda *arrays: (sharding.varying_like(substitute(**call.arguments(arrays)), *arrays),)
        )
    return None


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


def _ffi_call(call: Call, platform: str, results: Cores) -> Function:
    names = [operand.name for operand in call.operands]
    aliases = {names.index(name): i for name, i in call.op.aliases.items() if name in names}
    attributes = {name: _attribute(value) for name, value in call.attributes if value is not None}
    attributes |= {"kernel": call.op.name, "operands": ",".join(names)}
    if platform == "cpu":
        attributes |= {"threads": call.options.threads, "isa": call.options.isa or ""}
    scratch = call.kernel(platform).scratch
    expanded = call.op.expanded if platform == "cpu" else ()

    def on_one_device(*arrays: Array) -> tuple[Array, ...]:
        rows = call.operands[0].leading_shape(arrays[0])
        shapes = [jax.ShapeDtypeStruct(rows + core.shape, core.dtype) for core in results]
        if scratch:
            shapes.append(jax.ShapeDtypeStruct((scratch(**call.arguments(arrays)),), np.uint8))
        layouts = [
            _expanded_layout(x) if name in expanded else None
            for name, x in zip(names, arrays, strict=True)
        ]
        kernel = jax.ffi.ffi_call(
            native.target(call.op.name), shapes, input_layouts=layouts, input_output_aliases=aliases
        )
        outputs = kernel(*arrays, **attributes)[: len(results)]
        return tuple(sharding.varying_like(y, *arrays) for y in outputs)

    return on_one_device


def _raise_while_lowering(context: Any, x: Any, *, message: str) -> NoReturn:
    raise ValueError(message)


_refuse = Primitive("jaxops_refuse")
_refuse.def_abstract_eval(lambda x, *, message: x)
mlir.register_lowering(_refuse, _raise_while_lowering)


def _refusing(call: Call, reason: str, reference: Function) -> Function:
    """A branch that raises if it is compiled: only then is the platform known."""
    message = f"{call.op.public_name}: implementation='native' cannot run: {reason}"
    return lambda *arrays: tuple(_refuse.bind(y, message=message) for y in reference(*arrays))
