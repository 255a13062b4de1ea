"""A clock that leaves out the time spent compiling."""

import contextlib
from collections.abc import Callable, Iterator


class Stopwatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._paused_seconds = 0.0

    def now(self) -> float:
        return self._clock() - self._paused_seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = self.now()
        yield
        self._paused_seconds = self._clock() - start
