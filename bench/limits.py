"""Measures the CPU's read bandwidth and float32 multiply-add peak."""

import ctypes
import dataclasses
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.case import threads

_TRIES = 2


@dataclasses.dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def median(cls, samples: Iterable["Limits"]) -> "Limits":
        return cls(*np.median([dataclasses.astuple(sample) for sample in samples], axis=0).tolist())


def beyond_cache_bytes() -> int:
    """How much data a case must cycle through to be read from memory."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(size.read_text().strip("K\n")) << 10 for size in sizes), default=0)
    return max(2 * largest, 256 << 20)


@functools.cache
def _probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "limits.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        source = Path(__file__).with_name("limits.cc")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        probes = ctypes.CDLL(str(library))
    probes.multiply_add.restype = ctypes.c_int64
    return probes


def _best_rate(work: Callable[[int], int]) -> float:
    """`work(thread)` runs on every thread at once, and returns how much it did."""

    def rate() -> float:
        start = time.perf_counter()
        return sum(pool.map(work, range(threads()))) / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads()) as pool:
        return max(rate() for _ in range(_TRIES))


@functools.cache
def _memory() -> np.ndarray:
    return np.ones(beyond_cache_bytes() // 4, np.float32)


def measure() -> Limits:
    """Takes some tens of milliseconds, since on a shared machine it must be done often."""
    probes, parts = _probes(), np.array_split(_memory(), threads())

    def read(thread: int) -> int:
        part = parts[thread]
        probes.read_memory(ctypes.c_void_p(part.ctypes.data), ctypes.c_int64(part.size))
        return part.nbytes

    def multiply_add(thread: int) -> int:
        return probes.multiply_add(ctypes.c_int64(2_000_000), ctypes.byref(ctypes.c_float(0.5)))

    return Limits(_best_rate(read), _best_rate(multiply_add))
