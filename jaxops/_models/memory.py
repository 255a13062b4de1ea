"""Host memory for weights, which a CPU device uses where it lies."""

import contextlib
import math
import mmap

import jax
import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # `device_put` copies an array that is aligned to less.
_SLAB_BYTES = 256 << 20  # Pages that are never written cost nothing.


def _slab(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Decoding reads every weight once per token, and on small pages it waits for the TLB.
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel was built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Arena:
    """Hands out arrays from slabs of huge pages. A slab is freed with its last array."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        if jax.default_backend() != "cpu":
            return np.empty(shape, dtype)  # It lives only until the device has its copy.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > self._free.size:
            self._free = _slab(max(size, _SLAB_BYTES))
        array = self._free[:size].view(dtype).reshape(shape)
        self._free = self._free[size + -size % _ALIGNMENT :]
        return array
