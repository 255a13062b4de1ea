"""Replies as they come: all that a call's replies gain, or the text of one."""

import collections
import weakref
from collections.abc import Callable, Iterator, Sequence

from jaxops._engine.reply import Completion, Delta, Reply
from jaxops._engine.request import Request


class Deltas(Iterator[Delta]):
    """Dropping it cancels its requests.

    Attributes:
        prompts: The token ids of each prompt.
    """

    def __init__(self, groups: Sequence[Sequence[Reply]], changes: Iterator[Request]) -> None:
        self.prompts = [group[0].request.prompts[0] for group in groups]
        self._open = {reply.request: reply for group in groups for reply in group}
        self._changes = changes
        self._requests = list(self._open)
        weakref.finalize(self, _drop, self._requests).atexit = False

    def __next__(self) -> Delta:
        try:
            while self._open:
                if reply := self._open.get(next(self._changes)):
                    if (delta := reply.update()).completion:
                        del self._open[reply.request]
                    if delta.draws or delta.completion:
                        return delta
        except BaseException:
            self.close()
            raise
        _drop(self._requests)
        self.close()
        raise StopIteration

    def stop(self) -> None:
        """Ends the replies where they are. Any thread, or a signal handler, may call it."""
        for request in self._open.copy():
            request.cancel()

    def close(self) -> None:
        """Cancels the requests, and gives nothing more."""
        self.stop()
        self._open, self._changes = {}, iter(())


def _drop(requests: Sequence[Request]) -> None:
    for request in requests:
        request.is_cancelled = True
        request.news.clear()  # Or the two would wait for the garbage collector.


class Stream(Iterator[str]):
    """The pieces of a reply's text. It computes nothing while no piece is asked for.

    An exception while it works, Ctrl-C's included, ends it: reading on raises RuntimeError.

    Attributes:
        completion: The whole reply, once the pieces have run out; None until then.
        on_reasoning: Set it to a function, to be given each piece of the reasoning.
    """

    def __init__(self, deltas: Deltas) -> None:
        self.completion: Completion | None = None
        self.on_reasoning: Callable[[str], None] | None = None
        self._deltas = deltas
        self._pieces: collections.deque[str] = collections.deque()
        self._ending: Completion | None = None
        self._has_failed = False

    def __next__(self) -> str:
        if self._has_failed:
            raise RuntimeError("the stream was interrupted by an exception, and cannot go on")
        try:
            while not self._pieces:
                delta = next(self._deltas)
                if delta.reasoning and self.on_reasoning:
                    self.on_reasoning(delta.reasoning)
                self._pieces += delta.pieces
                self._ending = delta.completion
            return self._pieces.popleft()
        except StopIteration:
            self.completion = self.completion or self._ending
            self.close()
            raise
        except BaseException:
            self._has_failed = True
            self.close()
            raise

    def stop(self) -> None:
        """Ends the reply where it is. Any thread, or a signal handler, may call it."""
        self._deltas.stop()

    def close(self) -> None:
        """Ends the stream with no more pieces, and frees its part of the cache."""
        self._deltas.close()
        self._pieces.clear()
        self._ending = None
