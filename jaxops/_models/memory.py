"""Host memory for weights, which a CPU device uses where it lies."""

import contextlib
import math
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # `device_put` copies an array that is aligned to less.
_SLAB_BYTES = 256 << 20  # Pages that are never written cost nothing.
_STRETCH_BYTES = 64 << 20  # Between two, the thread waits for Python's lock.


def _slab(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Decoding reads every weight once per token, and on small pages it waits for the TLB.
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel was built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _touch(memory: np.ndarray) -> int:
    memory[:: mmap.PAGESIZE].fill(0)
    return memory.size


class Arena:
    """Hands out arrays from slabs of huge pages. A slab is freed with its last array."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._touched: Iterator[int] = iter(())
        self._ready: float = 0  # The bytes of `_free` that no other thread will write.

    @contextlib.contextmanager
    def expecting(self, size: int) -> Iterator[None]:
        """Has a thread run ahead through the first pages. In a virtual machine, getting one from
        the system can take longer than filling it.
        """
        thread = ThreadPoolExecutor(1)
        try:
            if jax.default_backend() == "cpu":
                self._free = _slab(size + _SLAB_BYTES)
                cuts = range(_STRETCH_BYTES, size, _STRETCH_BYTES)
                self._touched = thread.map(_touch, np.split(self._free[:size], cuts))
            yield
        finally:
            thread.shutdown(cancel_futures=True)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        if jax.default_backend() != "cpu":
            return np.empty(shape, dtype)  # It lives only until the device has its copy.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > self._free.size:
            self._free = _slab(max(size, _SLAB_BYTES))
        while self._ready < size:
            self._ready += next(self._touched, math.inf)
        array, used = self._free[:size].view(dtype).reshape(shape), size + -size % _ALIGNMENT
        self._free, self._ready = self._free[used:], self._ready - used
        return array
