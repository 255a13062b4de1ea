"""Teaches `flax.serialization`, which knows only the types that it is told of, a `QuantizedArray`.

Flax is slow to import and optional, so this waits until the user's program imports it.
"""

import dataclasses
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from jaxops._quant import interleaving
from jaxops._quant.array import QuantizedArray

_MODULE = "flax.serialization"


def _to_state(q: QuantizedArray) -> dict[str, Any]:
    """In GGUF's layout, so that any platform can restore it."""
    return {"data": q._in_rows()._data, "global_scale": q.global_scale, "format": q.format}


def _from_state(target: QuantizedArray, state: dict[str, Any]) -> QuantizedArray:
    data, wanted = state["data"], target._shape_of_bytes()
    if (state["format"], data.shape) != (target.format, wanted):
        raise ValueError(
            f"the checkpoint holds {state['format']} bytes {list(data.shape)}, but {target} "
            f"needs {list(wanted)}"
        )
    if target._interleaved:
        data = interleaving.interleave_in_place(np.array(data, order="C"))
    return dataclasses.replace(target, _data=data, global_scale=state["global_scale"])


def _register(serialization: ModuleType) -> None:
    serialization.register_serialization_state(QuantizedArray, _to_state, _from_state, True)


class _OnImport:
    """Stands in `sys.meta_path` until the module is looked for, and registers once it has run."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(sys.modules[_MODULE])

            spec.loader.exec_module = execute_and_register
        return spec


def register() -> None:
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _OnImport())
