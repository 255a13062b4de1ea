"""Keeps compiled programs on disk, under keys that need no tracing.

JAX's own cache finds a program by its lowered text, and getting that takes longer than compiling.
Here an entry is XLA's executable and the structure of its results, and jaxops itself calls it.
"""

import ast
import contextlib
import functools
import gzip
import hashlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
from jax.tree_util import PyTreeDef
from jaxlib import xla_client

from jaxops._core.fingerprints import Installation, described, name_of, named
from jaxops._core.replacing import replacing

_SUFFIX = ".program"


class Program(Protocol):
    def __call__(self, *inputs: Any) -> Any: ...

    def as_text(self) -> str | None: ...


class Store:
    """A folder whose programs take at most `max_bytes`, unless that is negative."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._max_bytes = folder, max_bytes
        self._installation = Installation()

    def place(self, name: str, identity: Any, device: Any) -> Path:
        if not self._installation.is_as_imported():
            raise OSError("jaxops has changed since it was imported")
        key = repr((described(identity), self._installation.described(device)))
        return self._folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()}{_SUFFIX}"

    def read(self, path: Path, device: Any) -> tuple[Any, PyTreeDef]:
        header, code = gzip.decompress(path.read_bytes()).split(b"\n", 1)  # It has a checksum.
        name, results = ast.literal_eval(header.decode())
        if name != path.name:
            raise ValueError(f"{path} holds another program")
        with contextlib.suppress(OSError):
            os.utime(path)
        return device.client.deserialize_executable(code, [device]), _decoded(results)

    def write(self, path: Path, executable: Any, results: PyTreeDef) -> None:
        header = repr((path.name, _encoded(results)))
        if _decoded(ast.literal_eval(header)[1]) != results:
            raise TypeError("the results have static fields that are not literals")
        with replacing(path) as file:
            file.write(gzip.compress(f"{header}\n".encode() + executable.serialize(), 1))
        if self._max_bytes >= 0:
            self._remove_least_recently_used()

    def _remove_least_recently_used(self) -> None:
        entries = {path: path.stat() for path in self._folder.glob(f"*{_SUFFIX}")}
        room = self._max_bytes
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
            if (room := room - entries[path].st_size) < 0:
                path.unlink(missing_ok=True)


in_use: Store | None = None  # Only the command sets it.


def compiled(
    program: Callable[..., Any],
    inputs: Sequence[Any],
    static: Mapping[str, Any],
    donated: Collection[str] = (),
    context: Callable[[], Any] = lambda: None,
) -> Program:
    """`program(*inputs, **static)`. `context` gives whatever else its trace depends on."""

    def compile(keep_unused: bool) -> jax.stages.Compiled:
        # JAX keeps what it compiles while the function lives, so it gets one that does not.
        function = functools.partial(program, **static)
        jitted = jax.jit(function, donate_argnames=donated, keep_unused=keep_unused)
        return jitted.lower(*inputs).compile()

    if (store := in_use) is None:
        return compile(keep_unused=False)
    leaves, structure = jax.tree.flatten(tuple(inputs))
    types = list(map(jax.typeof, leaves))
    try:
        sharding = _only_sharding(leaves)
        [device] = sharding.device_set
        shapes = " ".join(f"{x.dtype}{x.shape}{x.weak_type}" for x in types)
        identity = program, static, sorted(donated), structure, shapes, sharding.memory_kind
        path = store.place(program.__name__, (identity, context()), device)
    except (TypeError, OSError):
        return compile(keep_unused=False)
    # A cache may only save time, so whatever goes wrong with an entry, the program is compiled.
    with contextlib.suppress(Exception):
        return _Loaded(*store.read(path, device), types, sharding)
    fresh = compile(keep_unused=True)
    with contextlib.suppress(Exception):
        executable: Any = fresh.runtime_executable()
        if executable.local_devices() == [device] and _is_plain(fresh, len(leaves)):
            store.write(path, executable, fresh.out_tree)
    return fresh


def _only_sharding(leaves: Sequence[Any]) -> Any:
    """Programs on a mesh, or on several devices, are not kept."""
    found: set[Any] = {getattr(x, "sharding", None) for x in leaves} - {None}
    sharding, *others = found or [jax.device_put(0).sharding]
    if others or hasattr(sharding, "mesh") or len(sharding.device_set) > 1:
        raise TypeError("the inputs are not simply on one device")
    return sharding


def _is_plain(program: Any, input_count: int) -> bool:
    """Whether JAX would hand the executable the leaves as they are, and nothing else."""
    leaves = jax.tree.leaves((program.args_info, program.out_info))
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in leaves):
        return False
    return len(program.runtime_executable().get_parameter_layouts()) == input_count


def _encoded(tree: PyTreeDef) -> Any:
    if (node := tree.node_data()) is None:
        return None
    return name_of(node[0]), node[1], list(map(_encoded, tree.children()))


def _decoded(encoded: Any) -> PyTreeDef:
    node = encoded and (named(encoded[0]), encoded[1])
    children = map(_decoded, encoded[2] if encoded else [])
    return PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node, children)


class _Loaded:
    """Calls an executable. JAX can wrap one again only by way of pickle."""

    def __init__(
        self, executable: Any, results: PyTreeDef, types: list[Any], sharding: Any
    ) -> None:
        self._executable, self._results, self._types = executable, results, types
        self._sharding, self._devices = sharding, list(sharding.device_set)
        self._put = xla_client.batched_device_put  # Five times as fast as `jax.device_put`.

    def __call__(self, *inputs: Any) -> Any:
        arrays = [
            x if type(x) is xla_client.ArrayImpl else self._on_device(x, kind)
            for x, kind in zip(jax.tree.leaves(inputs), self._types, strict=True)
        ]
        outputs = self._executable.execute_sharded(arrays).disassemble_into_single_device_arrays()
        return self._results.unflatten([x for [x] in outputs])

    def _on_device(self, values: Any, kind: Any) -> jax.Array:
        if ((given := jax.typeof(values)).shape, given.dtype) != (kind.shape, kind.dtype):
            raise TypeError(f"the program was compiled for {kind}, but is given {given}")
        return self._put(kind, self._sharding, [values], self._devices)

    def as_text(self) -> str:
        return self._executable.get_hlo_text()
