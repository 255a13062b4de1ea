"""Splits a chat's reply, as it comes, into text, reasoning and tool calls."""

import functools
import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from jaxops._text import call_styles
from jaxops._text.call_styles import (
    CALL,
    END_CALL,
    END_PARAMETER,
    END_THINK,
    PARAMETER,
    PYTHON_TAG,
    THINK,
    Style,
    ToolCall,
)
from jaxops._text.reply_form import ReplyForm

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]  # It yields to wait for more text.
_SPACE = re.compile(r"\s*")


class Parts(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]


class ReplyParser:
    """The parts add up to the same however the reply is cut, and each character is read once.

    Only the start of a reply can be reasoning. The space around it and before a call is dropped.

    Attributes:
        markers: Their spellings must be added even if they are special tokens.
        is_over: Whether nothing more counts, as after the only call that is allowed.
    """

    def __init__(self, form: ReplyForm) -> None:
        self.markers = {THINK, END_THINK, *([CALL, END_CALL, END_PARAMETER] if form.style else [])}
        self.is_over = False
        self._form = form
        self._unread, self._at, self._is_last = "", 0, False
        self._text, self._reasoning = _Output(), _Output()
        self._calls: list[ToolCall] = []
        self._steps = self._reply()

    def add(self, piece: str, is_last: bool = False) -> Parts:
        """What has become certain."""
        self._unread, self._at, self._is_last = self._unread[self._at :] + piece, 0, is_last
        self.is_over = next(self._steps, True) is True
        calls, self._calls = self._calls, []
        return Parts(self._text.take(), self._reasoning.take(), calls)

    def _reply(self) -> _Reading[None]:
        is_thinking, is_continued = self._form.opening
        if not is_continued:
            space = yield from self._space()
            if is_thinking := (yield from self._skip(THINK)) or is_thinking:
                yield from self._space()
            else:
                self._text.write_trimmed(space)
        if is_thinking:
            yield from self._until(self._reasoning.write_trimmed, END_THINK)
            yield from self._space()
        if self._form.style is Style.LLAMA:
            yield from self._whole_call()
        elif self._form.style:
            yield from self._tagged_calls(self._form.style)
        else:
            yield from self._until(self._text.write)

    def _whole_call(self) -> _Reading[None]:
        tag = PYTHON_TAG * (yield from self._skip(PYTHON_TAG))
        start = yield from self._space()
        if not (yield from self._skip("{")):
            self._text.write(tag + start)
            yield from self._until(self._text.write)
            return
        body = [start, "{"]
        yield from self._until(body.append)
        if call := call_styles.read(Style.LLAMA, "".join(body), self._form.schemas):
            self._calls.append(call)
        else:
            self._text.write(tag + "".join(body))

    def _tagged_calls(self, style: Style) -> _Reading[None]:
        while (yield from self._until(self._text.write_trimmed, CALL)):
            body: list[str] = []
            end = yield from self._call_body(body.append, style)
            if not (call := call_styles.read(style, "".join(body), self._form.schemas)):
                self._text.write(CALL + "".join(body) + end)
                continue
            self._calls.append(call)
            self._text.drop_space()
            if not self._form.is_parallel:
                return
            space = yield from self._space()
            if self._at == len(self._unread):
                return
            self._text.write_trimmed(space * self._text.has_begun)
        self._text.write("")

    def _call_body(self, keep: Callable[[str], None], style: Style) -> _Reading[str]:
        """Up to the closing tag, which it returns. Within an argument, that is only text."""
        escapes = () if style is Style.XML else ("\\\\", '\\"')
        opening, *closings = (PARAMETER, END_PARAMETER) if style is Style.XML else ('"', '"', "\n")
        while (marker := (yield from self._until(keep, END_CALL, opening))) == opening:
            keep(marker)
            while (marker := (yield from self._until(keep, *closings, *escapes))) in escapes:
                keep(marker)
            keep(marker)
        return marker

    def _space(self) -> _Reading[str]:
        """Reads up to another character, or the end."""
        spaces = []
        while True:
            match = _SPACE.match(self._unread, self._at)
            assert match
            spaces.append(match[0])
            self._at = match.end()
            if self._at < len(self._unread) or self._is_last:
                return "".join(spaces)
            yield

    def _skip(self, marker: str) -> _Reading[bool]:
        """Reads `marker`, if that comes next."""
        while (coming := self._unread[self._at : self._at + len(marker)]) != marker:
            if self._is_last or not marker.startswith(coming):
                return False
            yield
        self._at += len(marker)
        return True

    def _until(self, keep: Callable[[str], None], *markers: str) -> _Reading[str]:
        """Reads past the first of `markers`, which it returns, or to the end."""
        while True:
            match = _search(markers, self._is_last).search(self._unread, self._at)
            assert match
            keep(self._unread[self._at : match.start()])
            is_found = match[0] in markers
            self._at = match.end() if is_found else match.start()
            if is_found or self._is_last:
                return match[0]
            yield


@functools.cache
def _search(markers: tuple[str, ...], is_last: bool) -> re.Pattern[str]:
    """Finds a marker, or else the end, along with what may begin a marker there."""
    beginnings = [] if is_last else [x[:n] for x in markers for n in range(1, len(x))]
    at_end = [re.escape(beginning) + r"\Z" for beginning in [*beginnings, ""]]
    return re.compile("|".join([*map(re.escape, markers), *at_end]))


class _Output:
    def __init__(self) -> None:
        self.has_begun = False
        self._ready: list[str] = []
        self._space: list[str] = []

    def write(self, text: str) -> None:
        self._ready += [*self._space, text]
        self.has_begun |= bool(text)
        self.drop_space()

    def write_trimmed(self, text: str) -> None:
        """Holds back the space at the end until more text follows."""
        if words := text.rstrip():
            self.write(words)
        self._space.append(text[len(words) :])

    def drop_space(self) -> None:
        self._space = []

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)
