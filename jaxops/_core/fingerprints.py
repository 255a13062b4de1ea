"""Describes all that a compiled program depends on, in a way that every process would."""

import dataclasses
import enum
import functools
import hashlib
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.tree_util import PyTreeDef
from jaxlib import xla_client

import jaxops

_IMPORTED = time.time()
_VARIABLES = ("JAX_", "XLA_", "LIBTPU_")
_HARMLESS = re.compile("jax_(log_compiles|compilation_cache_.*)", re.IGNORECASE)


class Installation:
    """The code that makes programs, and the settings that it reads."""

    def __init__(self) -> None:
        self._files = sorted(
            Path(folder, name)
            for root in jaxops.__path__
            for folder, _, names in os.walk(root)
            for name in names
            if name.endswith((".py", ".so", ".dylib"))
        )
        self._code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in self._files]
        # Tracing may import modules that add settings, which only the environment has touched.
        self._settings = sorted(jax.config.values)

    def is_as_imported(self) -> bool:
        """After an edit or an upgrade, the files are no longer the code that runs."""
        return not any(_IMPORTED <= file.stat().st_ctime <= time.time() for file in self._files)

    def described(self, device: Any) -> list[Any]:
        values = jax.config.values
        settings = [(name, repr(values[name])) for name in self._settings]
        settings += sorted(x for x in os.environ.items() if x[0].startswith(_VARIABLES))
        return [
            self._code,
            (jax.__version__, jaxlib.__version__, np.__version__, device.client.platform_version),
            [setting for setting in settings if not _HARMLESS.fullmatch(setting[0])],
            repr(jax.sharding.get_abstract_mesh()),
            (device.platform, device.device_kind, device.id, device.client.device_count()),
            xla_client.get_topology_for_devices([device]).fingerprint(),  # Has the CPU's features.
        ]


def described(value: Any) -> Any:
    """Literals that differ if the values do. Raises TypeError for what has no such form."""
    kind: Any = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if isinstance(value, np.dtype | np.generic):
        return repr(value)
    if isinstance(value, enum.Enum):
        parts = [value.value]
    elif isinstance(value, tuple | list):
        parts = list(value)
    elif isinstance(value, frozenset):
        parts = sorted(value)
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, PyTreeDef):
        return [described(value.node_data()), *map(described, value.children())]
    elif hasattr(value, "__qualname__"):
        return name_of(value)
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        raise TypeError(f"a {kind.__name__} cannot be described")
    return name_of(kind), *map(described, parts)


@functools.lru_cache(maxsize=256)
def name_of(definition: Any) -> str:
    """Of a function or a class whose code is covered by `Installation`."""
    name = f"{definition.__module__}:{definition.__qualname__}"
    if not re.match(r"(builtins|numpy|ml_dtypes|jax|jaxops)\b", name):
        raise TypeError(f"{name} may change unseen")
    if named(name) is not definition:
        raise TypeError(f"{name} is not defined once, in its module")
    return name


def named(name: str) -> Any:
    """Undoes `name_of`. It imports nothing."""
    module, attribute = name.split(":")
    is_none = name == "builtins:NoneType"
    return type(None) if is_none else getattr(sys.modules.get(module), attribute, None)
