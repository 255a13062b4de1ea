"""Blocking work for an event loop: each request in flight has a thread."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxops._server.errors import Refusal

Work = Callable[["Job"], Iterator[Any]]


class Job:
    """Its thread never waits for the reader, so a slow one holds no place in the engine.

    Attributes:
        results: What the work yields, then its exception if it raises one, and then None.
    """

    def __init__(self) -> None:
        self.results: asyncio.Queue[Any] = asyncio.Queue()
        self.is_stopped = False
        self._stop: Callable[[], object] | None = None

    def stop(self) -> None:
        self.is_stopped = True
        if stop := self._stop:
            stop()

    @contextlib.contextmanager
    def stopped_by(self, stop: Callable[[], object]) -> Iterator[None]:
        """For the work's thread."""
        self._stop = stop
        try:
            if self.is_stopped:
                stop()
            yield
        finally:
            self._stop = None
            stop()


class Jobs:
    """For the event loop's thread alone."""

    def __init__(self, most: int) -> None:
        self.count, self._most = 0, most
        self._threads = ThreadPoolExecutor(most, "request")

    def start(self, work: Work) -> Job:
        if self.count == self._most:
            message = f"the server is at its limit of {self._most} requests; try again soon"
            raise Refusal(429, "queue_full", message)
        job, tell = Job(), asyncio.get_running_loop().call_soon_threadsafe

        def run() -> None:
            try:
                for result in work(job):
                    tell(job.results.put_nowait, result)
            except Exception as error:
                tell(job.results.put_nowait, error)
            finally:
                tell(self._end, job)

        self._threads.submit(run)
        self.count += 1
        return job

    def _end(self, job: Job) -> None:
        self.count -= 1
        job.results.put_nowait(None)

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown)
