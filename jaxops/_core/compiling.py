"""Keeps a bounded number of compiled programs, which callers share."""

import collections
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxops._core.op import public

_MAX_PROGRAMS = 64  # Each takes megabytes, and hundreds of the process's memory mappings.

_programs: collections.OrderedDict[Any, jax.stages.Compiled] = collections.OrderedDict()
_lock = threading.Lock()


@jax.tree_util.register_static
class _TraceContext:
    """JAX traces one anew when a setting or an option changes, and when its caches are cleared."""


@jax.jit
def _trace_context() -> _TraceContext:
    return _TraceContext()


@public
def compiled(
    program: Callable[..., Any], *inputs: Any, in_place: bool = True, **static: Any
) -> jax.stages.Compiled:
    """`program` for inputs like these. It updates any argument called `cache` `in_place`."""
    arrays, structure = jax.tree.flatten(inputs)
    kinds = ((jax.typeof(x), getattr(x, "sharding", None)) for x in arrays)
    key = _trace_context.eval_shape(), program, *static.values(), structure, *kinds
    with _lock:
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]
    # JAX keeps what it compiles for as long as the function lives, so it gets one that does not.
    function = functools.partial(program, **static)
    donated = {"cache"}.intersection(inspect.signature(program).parameters if in_place else ())
    executable = jax.jit(function, donate_argnames=donated).lower(*inputs).compile()
    with _lock:
        _programs[key] = executable
        while len(_programs) > _MAX_PROGRAMS:
            _programs.popitem(last=False)
    return executable
