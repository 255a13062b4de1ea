"""Runs the CUDA kernels in this process, on the CPU. docs/cuda-on-cpu.md says how to build them."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from jaxops._core.op import Op

_DEFAULT_BUILD = Path(__file__).parents[2] / "build/ci/cuda"


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int


H100 = Card(90, 132, 227 << 10)
A100 = Card(80, 108, 163 << 10)
RTX_3090 = Card(86, 82, 99 << 10)


@functools.cache
def device() -> ModuleType:
    """The module that holds the handlers, the interpreter and their controls."""
    folder = os.environ.get("JAXOPS_EMULATION_BUILD", str(_DEFAULT_BUILD))
    spec = importlib.machinery.PathFinder.find_spec("_emulated_cuda", [folder])
    if spec is None:
        raise ImportError(f"the emulated CUDA module is not built in {folder}")
    return importlib.util.module_from_spec(spec)


def installed() -> bool:
    return sys.modules.get("jaxops._cuda") is sys.modules.get("_emulated_cuda", False)


def install() -> None:
    """Makes the GPU's handlers stand in for the CPU's. Call it before the first op runs."""
    if installed():
        return
    if "jaxops._cpu" in sys.modules:
        raise RuntimeError("the CPU's kernels are already loaded")
    module = device()
    module.__spec__.loader.exec_module(module)
    module.load_isas, module.isas, module.available_cpus = lambda folder: None, list, lambda: 1
    for name in "_emulated_cuda", "jaxops._cpu", "jaxops._cuda":
        sys.modules[name] = module

    ops = [op for name, op in Op.declared.items() if name in module.kernels()]
    for op in ops:
        op.kernels["cpu"] = op.kernels["cuda"]
        op.expanded = ()  # Layouts that only the CPU's compiler needs.
    module.set_kernels_with_scratch({op.name for op in ops if op.kernels["cuda"].scratch})
    module.set_card(*H100)


@contextlib.contextmanager
def card(other: Card) -> Iterator[None]:
    """Calls that finish inside the block run on another card than an H100."""
    device().set_card(*other)
    try:
        yield
    finally:
        device().set_card(*H100)


@contextlib.contextmanager
def moved_states() -> Iterator[None]:
    """Calls that finish inside the block get each state's operand and result at two addresses."""
    device().set_states_move(True)
    try:
        yield
    finally:
        device().set_states_move(False)
