"""One prompt's reply: while it grows, and when it is done."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Literal

from jaxops._text.streaming import Detokenizer, StopFilter

FinishReason = Literal["stop", "length"]


@dataclasses.dataclass(frozen=True)
class Completion:
    """What a model wrote after one prompt.

    Attributes:
        text: Ends before any stop string, and has no special tokens. Empty without a tokenizer.
        tokens: The new ids, without the end token.
        finish_reason: "stop" for an end token or a stop string; "length" for `max_new_tokens` or
            the context size.
        stats: `prompt_tokens` and `prompt_seconds`; `decode_tokens`, those drawn after the first,
            and `decode_seconds`; the tokens `drafted`, and how many of those were `accepted`.
            Times are the whole batch's, and leave out compilation.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: dict[str, float]


class Reply:
    """Takes the tokens drawn for one row, and decides where they end."""

    def __init__(
        self,
        limit: int,
        end_tokens: Collection[int],
        detokenizer: Detokenizer | None,
        stops: StopFilter,
    ) -> None:
        self._limit = limit
        self._end_tokens = end_tokens
        self._detokenizer = detokenizer
        self._filter = stops
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.drawn = 0
        self.finish_reason: FinishReason | None = None if limit else "length"

    @property
    def room(self) -> int:
        """How many more tokens it takes."""
        return 0 if self.finish_reason else self._limit - len(self.tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        self.drawn += len(tokens)
        for token in tokens:
            if not self.finish_reason:
                self._add(token)

    def _add(self, token: int) -> None:
        self._write(self._filter.add_special(token))
        if token in self._end_tokens:
            self.finish("stop")
            return
        self.tokens.append(token)
        if self._detokenizer and not self._filter.stopped:
            self._write(self._filter.add(self._detokenizer.add(token)))
        if self._filter.stopped:
            self.finish_reason = "stop"
        elif not self.room:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self._detokenizer and not self._filter.stopped:
            self._write(self._filter.add(self._detokenizer.rest()) + self._filter.held)
        self.finish_reason = "stop" if self._filter.stopped else reason

    def _write(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)
