"""One prompt's reply: while it grows, and when it is done."""

import dataclasses
from typing import Any, Literal

from jaxops._engine.request import NAN_LOGITS, NO_TOKEN, Draw, Request
from jaxops._text.reply_parser import ReplyParser
from jaxops._text.streaming import Detokenizer, StopFilter
from jaxops._text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


@dataclasses.dataclass(frozen=True)
class Completion:
    """What a model wrote after one prompt.

    Attributes:
        text: Ends before any stop string, and has no special tokens, and in a chat no reasoning or
            tool calls. Empty without a tokenizer.
        tokens: The new ids, without the end token unless it was to be kept.
        finish_reason: "stop" for an end token or a stop string; "length" for `max_new_tokens` or
            the context size.
        stats: `prompt_tokens`, of which `cached_tokens` were not computed again, and
            `prompt_seconds`; `decode_tokens`, those drawn after the first, and `decode_seconds`;
            the tokens `drafted`, and how many of those were `accepted`. Times are those of the
            steps that it took part in, and leave out compilation.
        logprobs: If asked for, that of each token, before bias, penalties and temperature.
        top_logprobs: With them, for each token those of the likeliest ids, the likeliest first.
        reasoning: In a chat, what the model thought before it answered, if anything.
        tool_calls: In a chat with `tools`, each call's "name", and its "arguments" as a dict.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: dict[str, float]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Delta:
    """What one reply has gained.

    Attributes:
        index: The reply's place among those of its call, prompt by prompt.
        pieces: Of its text, about one for each token.
        completion: The whole reply, in its last delta.
    """

    index: int
    pieces: list[str] = dataclasses.field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    draws: list[Draw] = dataclasses.field(default_factory=list)
    completion: Completion | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Reply:
    """Turns a request's draws into text, reasoning and calls, and ends it at a stop string."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.request, self._settings = request, request.rules.settings
        form = request.rules.form
        self._parser = ReplyParser(form) if form else None
        context = [] if form and not form.opening.is_continued else request.prompts[0]
        markers = self._parser.markers if self._parser else ()
        self._detokenizer = Detokenizer(tokenizer, context, markers) if tokenizer else None
        self._filter = StopFilter(self._settings.stop, tokenizer, markers)
        self._kept: list[Draw] = []
        self._pieces: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[dict[str, Any]] = []
        self._delta = Delta(index)
        self.finish_reason: FinishReason | None = None

    def update(self) -> Delta:
        """Catches up with the request. It must not have finished."""
        request, known = self.request, len(self._kept)
        self._delta = Delta(self._delta.index)
        while not self.finish_reason and len(self._kept) < len(request.draws):
            self._add(request.draws[len(self._kept)])
        if not self.finish_reason and len(self._kept) == request.limit:
            self._finish("length")
        elif not self.finish_reason and request.is_cancelled:
            if request.failure:
                raise ValueError(request.failure)
            self._finish("stop")
        self._delta.draws = self._kept[known:]
        self._delta.completion = self._completion() if self.finish_reason else None
        return self._delta

    def _add(self, draw: Draw) -> None:
        if draw.token == NO_TOKEN:
            raise ValueError(self.request.failure or NAN_LOGITS)
        is_end = draw.token in self.request.rules.end_tokens
        may_stop = self._settings.stop and len(self._kept) >= self._settings.min_new_tokens
        self._kept += [draw] * (self._settings.keep_end_token or not is_end)
        if may_stop:
            self._write(self._filter.add_special(draw.token))
        if self._detokenizer and not (is_end or self._filter.stopped):
            text = self._detokenizer.add(draw.token)
            self._write(self._filter.add(text) if may_stop else text)
        if draw.is_last or self._filter.stopped or (self._parser and self._parser.is_over):
            self._finish("stop")

    def _finish(self, reason: FinishReason) -> None:
        if self._detokenizer and not self._filter.stopped:
            self._write(self._filter.add(self._detokenizer.rest()) + self._filter.held)
        self._write("", is_last=True)
        self.finish_reason = "stop" if self._filter.stopped else reason
        self.request.is_cancelled = True

    def _write(self, piece: str, is_last: bool = False) -> None:
        if self._parser:
            piece, reasoning, calls = self._parser.add(piece, is_last)
            self._reasoning.append(reasoning)
            self._calls += calls
            self._delta.reasoning += reasoning
            self._delta.tool_calls += calls
        if piece:
            self._pieces.append(piece)
            self._delta.pieces.append(piece)

    def _completion(self) -> Completion:
        assert self.finish_reason
        request, kept = self.request, self._kept
        stats = {
            "prompt_tokens": len(request.prompts[0]),
            "cached_tokens": request.cached_tokens or 0,
            "decode_tokens": max(len(request.draws) - 1, 0),
        } | dataclasses.asdict(request.stats)
        done = Completion("".join(self._pieces), [x.token for x in kept], self.finish_reason, stats)
        reasoning = "".join(self._reasoning) or None
        done = dataclasses.replace(done, reasoning=reasoning, tool_calls=self._calls)
        if self._settings.logprobs is None:
            return done
        logprobs, tops = [x.logprob for x in kept], [x.top_logprobs for x in kept]
        return dataclasses.replace(done, logprobs=logprobs, top_logprobs=tops)
