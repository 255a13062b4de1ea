"""Splits a chat's reply, as it comes, into text, reasoning and tool calls."""

import contextlib
import functools
import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from jaxops._text import call_styles
from jaxops._text.call_styles import Style, ToolCall
from jaxops._text.markers import (
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTIONS,
    MARKER,
    MESSAGE,
    START,
    Reasoning,
)
from jaxops._text.messages import arguments_of
from jaxops._text.reply_form import ReplyForm

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]  # It yields to wait for more text.
_SPACE = re.compile(r"\s*")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)([^\s<]+)")


class Parts(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]


class ReplyParser:
    """The parts add up to the same however the reply is cut, and each character is read once.

    Only the start of a reply can be reasoning, unless its messages have channels. The space around
    reasoning and before a call is dropped.

    Attributes:
        markers: Their spellings must be added even if they are special tokens.
        is_over: Whether nothing more counts, as after the only call that is allowed.
    """

    def __init__(self, form: ReplyForm) -> None:
        tags, style = form.opening.reasoning, form.style
        self.markers = {*MARKER.findall(tags.start), tags.end}
        self.markers |= {START, CONSTRAIN} if tags is Reasoning.HARMONY else set()
        self.markers |= {style.start, style.end, *style.inner} - {""} if style else set()
        self.is_over = False
        self._form = form
        self._unread, self._at, self._is_last = "", 0, False
        self._text, self._reasoning = _Output(), _Output()
        self._calls: list[ToolCall] = []
        self._steps = self._messages() if tags is Reasoning.HARMONY else self._reply()

    def add(self, piece: str, is_last: bool = False) -> Parts:
        """What has become certain."""
        self._unread, self._at, self._is_last = self._unread[self._at :] + piece, 0, is_last
        self.is_over = next(self._steps, True) is True
        calls, self._calls = self._calls, []
        return Parts(self._text.take(), self._reasoning.take(), calls)

    def _reply(self) -> _Reading[None]:
        (is_thinking, is_continued, tags), style = self._form.opening, self._form.style
        if not is_continued:
            space = yield from self._space()
            if is_thinking := (yield from self._skip(tags.start)) or is_thinking:
                yield from self._space()
            else:
                self._text.write_trimmed(space)
        if is_thinking:
            # In this style a model may call before it has closed its reasoning.
            calls = [style.start] if style is Style.FENCED else []
            end = yield from self._until(self._reasoning.write_trimmed, tags.end, *calls)
            self._at -= len(end) * (end in calls)
            yield from self._space()
        if style is Style.LLAMA:
            yield from self._whole_call(style)
        elif style:
            yield from self._marked_calls(style)
        else:
            yield from self._until(self._text.write)

    def _messages(self) -> _Reading[None]:
        is_thinking, is_continued, _ = self._form.opening
        if is_continued:
            header = CHANNEL + ("analysis" if is_thinking else "commentary")  # More may follow.
        else:
            header = yield from self._header()
        while header:
            channel = header.rpartition(CHANNEL)[2].lstrip()
            if recipient := _RECIPIENT.search(header):
                if (yield from self._addressed(header, recipient[1].removeprefix(FUNCTIONS))):
                    return
            else:
                output = self._reasoning if channel.startswith("analysis") else self._text
                output.begin_paragraph()
                yield from self._until(output.write_trimmed, END)
                if channel.startswith("final"):
                    self._text.write("")
                    return
            header = yield from self._header()

    def _header(self) -> _Reading[str]:
        """Empty at the end. Without a header, the rest of the reply is text."""
        space = yield from self._space()
        for opening in CHANNEL, START, "to=":
            if (yield from self._skip(opening)):
                parts = [opening]
                return "".join(parts) if (yield from self._until(parts.append, MESSAGE)) else ""
        self._text.write(space)
        yield from self._until(self._text.write)
        return ""

    def _addressed(self, header: str, name: str) -> _Reading[bool]:
        """Reads a message to a tool, and says whether the reply is over."""
        body: list[str] = []
        yield from self._call_body(body.append, Style.HARMONY, END)
        with contextlib.suppress(ValueError):
            if self._form.style and (text := "".join(body).strip()):
                return self._keep([{"name": name, "arguments": arguments_of(text)}])
        self._text.begin_paragraph()
        self._text.write(header + MESSAGE + "".join(body))
        return False

    def _whole_call(self, style: Style) -> _Reading[None]:
        tag = style.start * (yield from self._skip(style.start))
        start = yield from self._space()
        if not (yield from self._skip("{")):
            self._text.write(tag + start)
            yield from self._until(self._text.write)
            return
        body = [start, "{"]
        yield from self._until(body.append)
        if calls := call_styles.read(style, "".join(body), self._form.schemas):
            self._keep(calls)
        else:
            self._text.write(tag + "".join(body))

    def _marked_calls(self, style: Style) -> _Reading[None]:
        while (yield from self._until(self._text.write_trimmed, style.start)):
            body: list[str] = []
            end = yield from self._call_body(body.append, style, style.end or style.start)
            if not style.end:  # What ended it begins the next.
                self._at, end = self._at - len(end), ""
            if not (calls := call_styles.read(style, "".join(body), self._form.schemas)):
                self._text.write(style.start + "".join(body) + end)
                continue
            if self._keep(calls):
                return
            space = yield from self._space()
            if self._at == len(self._unread):
                return
            self._text.write_trimmed(space * self._text.has_begun)
        self._text.write("")

    def _keep(self, calls: list[ToolCall]) -> bool:
        """Says whether the reply is over."""
        self._calls += calls if self._form.is_parallel else calls[:1]
        self._text.drop_space()
        return not self._form.is_parallel

    def _call_body(self, keep: Callable[[str], None], style: Style, end: str) -> _Reading[str]:
        """Up to `end`, which it returns if it comes. Within an argument, that is only text."""
        while (marker := (yield from self._until(keep, end, *style.quotes))) in style.quotes:
            closings, escapes = style.quotes[marker]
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

    def begin_paragraph(self) -> None:
        self._space = ["\n\n"] * self.has_begun

    def drop_space(self) -> None:
        self._space = []

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)
