"""Loads the compiled modules, and registers their kernels with XLA."""

import dataclasses
import functools
import importlib
import importlib.util
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

from jaxops._core import store

MODULES = {"cpu": "jaxops._cpu", "cuda": "jaxops._cuda", "rocm": "jaxops._hip"}
PLATFORMS = tuple(MODULES)
# Handlers that are not ops.
_SELF_TEST, UNWRITTEN, DRAW_TOKENS = "self_test", "unwritten", "draw_tokens"


@dataclasses.dataclass(frozen=True)
class Backend:
    """The kernels that work on one platform, or why there are none."""

    kernels: frozenset[str] = frozenset()
    problem: str | None = None
    helpers: frozenset[str] = frozenset()
    backward: frozenset[str] = frozenset()


def target(kernel: str) -> str:
    """The custom call's name in compiled programs."""
    return f"jaxops_{kernel}"


@functools.cache
def _module(platform: str) -> ModuleType:
    module = importlib.import_module(MODULES[platform])
    if platform == "cpu":
        module.load_isas(str(Path(str(module.__file__)).parent))
    return module


def isas() -> list[str]:
    """The built instruction sets that this CPU runs, the preferred one first."""
    try:
        return _module("cpu").isas()
    except (ImportError, RuntimeError):
        return []


def available_cpus() -> int:
    return _module("cpu").available_cpus() if isas() else 0


def scratch_bytes(platform: str, kernel: str, **sizes: int) -> int:
    """Asks a GPU module how much working memory a call of these sizes needs."""
    return _module(platform).scratch_bytes(kernel, {name: int(n) for name, n in sizes.items()})


def devices(platform: str) -> list[jax.Device]:
    """Those of this process, if JAX has the platform at all."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def _increment(x: jax.Array) -> jax.Array:
    call = jax.ffi.ffi_call(target(_SELF_TEST), jax.ShapeDtypeStruct((), np.int32))
    return call(x, kernel=_SELF_TEST, operands="x", threads=1, isa="")


def _self_test(device: jax.Device) -> None:
    """Runs one handler: a module built on newer XLA headers registers, then fails when called."""
    word = jax.device_put(np.int32(41), device)
    if (answer := np.asarray(store.compiled(_increment, [word], {})(word))) != 42:
        raise RuntimeError(f"its self-test gave {answer}")


def _load(platform: str) -> Backend:
    if importlib.util.find_spec(MODULES[platform]) is None:
        return Backend(problem=f"jaxops was built without its {platform} module")
    if not devices(platform):
        return Backend(problem=f"JAX has no {platform} device")
    try:
        module = _module(platform)
        for kernel in module.kernels():
            jax.ffi.register_ffi_target(
                target(kernel),
                module.handler(),
                platform="cpu" if platform == "cpu" else platform.upper(),
            )
        _self_test(devices(platform)[0])
    except (ImportError, RuntimeError) as error:
        problem = f"the {platform} module does not work with jax {jax.__version__}: {error}"
        warnings.warn(
            f"jaxops runs on plain JAX, since {problem}. To build it for this jax, install it "
            "again with pip's --no-build-isolation",
            RuntimeWarning,
            stacklevel=1,
        )
        return Backend(problem=problem)
    handlers, helpers = frozenset(module.kernels()), {UNWRITTEN, DRAW_TOKENS}
    backward = frozenset(name for name in handlers if name.endswith("_backward"))
    kernels = handlers - helpers - backward - {_SELF_TEST}
    return Backend(kernels, helpers=handlers & helpers, backward=backward)


_backends: dict[str, Backend] = {}
_loading = threading.Lock()


def backend(platform: str) -> Backend:
    """Loads and tests the platform's module on first use."""
    with _loading:
        if platform not in _backends:
            # A new thread is outside whatever trace, mesh or transfer guard the caller is in.
            with ThreadPoolExecutor(1) as thread:
                _backends[platform] = thread.submit(_load, platform).result()
        return _backends[platform]
