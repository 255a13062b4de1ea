"""Keeps a bounded number of compiled programs, which callers share."""

import collections
import inspect
import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxops._core import native, options, records, store
from jaxops._core.op import public
from jaxops._core.store import Program

_MAX_PROGRAMS = 64  # Each takes megabytes, and hundreds of the process's memory mappings.

_programs: collections.OrderedDict[Any, Program] = collections.OrderedDict()
_lock = threading.Lock()


@jax.tree_util.register_static
class _TraceContext:
    """JAX traces one anew when a setting or an option changes, and when its caches are cleared."""


@jax.jit
def _trace_context() -> _TraceContext:
    return _TraceContext()


def _choices() -> Any:
    """What decides how ops run. It registers the kernels too, which a stored program calls."""
    backends = [native.backend(platform) for platform in native.PLATFORMS]
    return options.current(), records.current(), records.cards(), backends, native.available_cpus()


@public
def compiled(program: Callable[..., Any], *inputs: Any, **static: Any) -> Program:
    """`program` for inputs like these. It updates any argument called `cache` in place."""
    arrays, structure = jax.tree.flatten(inputs)
    kinds = ((jax.typeof(x), getattr(x, "sharding", None)) for x in arrays)
    key = _trace_context.eval_shape(), program, *static.items(), structure, *kinds
    with _lock:
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]
    donated = {"cache"}.intersection(inspect.signature(program).parameters)
    executable = store.compiled(program, inputs, static, donated, _choices)
    with _lock:
        _programs[key] = executable
        while len(_programs) > _MAX_PROGRAMS:
            _programs.popitem(last=False)
    return executable
