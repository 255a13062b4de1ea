"""One reply, as a `choice` of the protocol: delta by delta, or whole."""

import dataclasses
import json
import secrets
from collections.abc import Sequence
from typing import Any

from jaxops._engine.reply import Delta
from jaxops._engine.request import Draw
from jaxops._server import logprobs
from jaxops._text.tokenizer import Tokenizer


def joined(deltas: Sequence[Delta]) -> Delta:
    """All of one reply's, as if it had come at once."""
    return dataclasses.replace(
        deltas[-1],
        pieces=[piece for delta in deltas for piece in delta.pieces],
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=[call for delta in deltas for call in delta.tool_calls],
        draws=[draw for delta in deltas for draw in delta.draws],
    )


class ChatChoice:
    prefix, kind, kind_of_chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, has_logprobs: bool, is_streamed: bool) -> None:
        self._tokenizer, self._has_logprobs = tokenizer, has_logprobs
        self._is_streamed, self._has_begun, self._calls = is_streamed, False, 0

    def add(self, delta: Delta) -> dict[str, Any] | None:
        """None if there is nothing to tell yet."""
        message: dict[str, Any] = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = list(map(self._call, delta.tool_calls))
        if not (message or delta.completion or self._has_logprobs):
            return None
        if not self._has_begun:  # Clients join repeated strings, so the role comes once.
            message = {"role": "assistant", "content": None if self._calls else ""} | message
            self._has_begun = True
        reason = delta.completion and delta.completion.finish_reason
        draws = list(delta.draws)
        if reason == "stop" and draws and self._tokenizer.token_bytes.is_special(draws[-1].token):
            draws.pop()
        return {
            "index": delta.index,
            "delta" if self._is_streamed else "message": message,
            "logprobs": logprobs.of_chat(self._tokenizer, draws) if self._has_logprobs else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls else reason,
        }

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        place = {"index": self._calls} if self._is_streamed else {}
        self._calls += 1
        arguments = json.dumps(call["arguments"], ensure_ascii=False)
        function = {"name": call["name"], "arguments": arguments}
        name = f"call_{secrets.token_hex(12)}"
        return place | {"id": name, "type": "function", "function": function}


class TextChoice:
    prefix, kind, kind_of_chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, tokenizer: Tokenizer, has_logprobs: bool, prompt: Sequence[int]) -> None:
        self._columns = logprobs.Columns(tokenizer, prompt) if has_logprobs else None
        self._echo = ""

    def echo(self, text: str, scores: Sequence[Draw]) -> None:
        self._echo = text
        if self._columns:
            self._columns.echo(text, scores)

    def add(self, delta: Delta) -> dict[str, Any] | None:
        """None if there is nothing to tell yet."""
        text, self._echo = self._echo + delta.text, ""
        if not (text or delta.completion or self._columns):
            return None
        return {
            "index": delta.index,
            "text": text,
            "logprobs": self._columns and self._columns.take(delta.draws),
            "finish_reason": delta.completion and delta.completion.finish_reason,
        }
