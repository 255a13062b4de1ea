"""A reply's text, piece by piece."""

from collections.abc import Iterator

from jaxops._engine.reply import Completion, Reply
from jaxops._engine.request import Request


class Stream(Iterator[str]):
    """The pieces of a reply's text. It computes nothing while no piece is asked for.

    An exception while it works, Ctrl-C's included, ends it: reading on raises RuntimeError.

    Attributes:
        completion: The whole reply, once the pieces have run out; None until then.
    """

    def __init__(self, reply: Reply, changes: Iterator[Request]) -> None:
        self.completion: Completion | None = None
        self._reply = reply
        self._changes: Iterator[Request] | None = changes
        self._given = 0
        self._has_failed = False

    def __next__(self) -> str:
        if self._has_failed:
            raise RuntimeError("the stream was interrupted by an exception, and cannot go on")
        try:
            return self._next_piece()
        except StopIteration:
            raise
        except BaseException:
            self._has_failed = True
            self.close()
            raise

    def _next_piece(self) -> str:
        reply, changes = self._reply, self._changes
        if changes is None:
            raise StopIteration
        while self._given == len(reply.pieces):
            if reply.finish_reason:
                self.completion = reply.completion()
                self.close()
                raise StopIteration
            next(changes)
            reply.update()
        self._given += 1
        return reply.pieces[self._given - 1]

    def stop(self) -> None:
        """Ends the reply where it is. Any thread, or a signal handler, may call it."""
        self._reply.request.is_cancelled = True

    def close(self) -> None:
        """Ends the stream with no more pieces, and frees its part of the cache."""
        self.stop()
        self._changes = None
