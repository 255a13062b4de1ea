"""Compiles for an H100 with XLA's real GPU compiler, which needs no GPU. Nothing can run."""

import dataclasses
import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path

import jax
from jax.experimental import topologies

from jaxops._core import native

_TARGET = Path(__file__).with_name("h100.txtpb")


@functools.cache
def kernels():
    """Registers the real CUDA module, as jaxops would if JAX had a GPU, and names its kernels."""
    spec = importlib.machinery.PathFinder.find_spec("_cuda", [os.environ["JAXOPS_CUDA_BUILD"]])
    module = sys.modules["jaxops._cuda"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    names = frozenset(module.kernels())
    for name in names:
        jax.ffi.register_ffi_target(native.target(name), module.handler(), platform="CUDA")
    native._backends["cuda"] = native.Backend(names)
    jax.clear_caches()
    return names


@functools.cache
def _sharding():
    kernels()
    settings = {"target_config": _TARGET.read_text(), "topology": "1x1x1"}
    (device,) = topologies.get_topology_desc("h100", "cuda", **settings).devices
    return jax.sharding.make_single_device_sharding(device)


@dataclasses.dataclass(frozen=True)
class Program:
    hlo: str
    launches: str  # XLA's thunks, one to a line, and indented inside those that hold others.
    aliased_bytes: int
    temporary_bytes: int

    @property
    def kernels(self):
        return sorted(re.findall(r'custom_call_target="jaxops_(\w+)"', self.hlo))

    def copies(self, array):
        """The copies of anything shaped like `array`."""
        return re.findall(rf"\S+\[{','.join(map(str, array.shape))}\]\S* copy\(", self.hlo)

    @property
    def outside_graphs(self):
        """The kinds of launch that no CUDA graph captures."""
        kinds, graph_depth = [], None
        for indent, kind in re.findall(r"^( *)\d+: k(\w+)", self.launches, re.MULTILINE):
            if graph_depth is None or len(indent) <= graph_depth:
                graph_depth = len(indent) if kind == "CommandBuffer" else None
                kinds += [kind] * (graph_depth is None)
        return kinds


def compiled(function, *arguments, **jit_options):
    def on_the_h100(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding())

    lowered = jax.jit(function, **jit_options).lower(*jax.tree.map(on_the_h100, arguments))
    with tempfile.TemporaryDirectory() as folder:
        # By default XLA does not trouble to capture fewer than five launches.
        program = lowered.compile({"xla_dump_to": folder, "xla_gpu_graph_min_graph_size": 1})
        # The second file, with the graphs, is written only if there are any.
        launches = max(Path(folder).glob("*.thunk_sequence*.txt"))
        memory = program.memory_analysis()
        sizes = memory.alias_size_in_bytes, memory.temp_size_in_bytes
        return Program(program.as_text(), launches.read_text(), *sizes)
