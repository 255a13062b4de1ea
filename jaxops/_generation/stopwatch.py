"""A clock that leaves out the time spent compiling."""

import contextlib
import time
from collections.abc import Iterator


class Stopwatch:
    def __init__(self) -> None:
        self._paused_seconds = 0.0

    def now(self) -> float:
        return time.perf_counter() - self._paused_seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = self.now()
        yield
        self._paused_seconds = time.perf_counter() - start
