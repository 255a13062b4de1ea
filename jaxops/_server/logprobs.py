"""The log-probabilities of one reply's tokens, in the two forms that the protocol has."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxops._engine.request import Draw
from jaxops._text.streaming import Detokenizer
from jaxops._text.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no infinity.


def bytes_of(tokenizer: Tokenizer, token: int) -> bytes:
    table = tokenizer.token_bytes
    return table.of(token, False) if table.is_text(token) else table.spelling(token).encode()


def _text_of(tokenizer: Tokenizer, token: int) -> str:
    """Parts of characters are escaped, so that no two of them look the same."""
    data = bytes_of(tokenizer, token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def of_chat(tokenizer: Tokenizer, draws: Iterable[Draw]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, data = _text_of(tokenizer, token), list(bytes_of(tokenizer, token))
        return {"token": text, "logprob": max(logprob, _LEAST), "bytes": data}

    content = [
        entry(x.token, x.logprob) | {"top_logprobs": [entry(*y) for y in x.top_logprobs.items()]}
        for x in draws
    ]
    return {"content": content}


class Columns:
    """A completion's form: lists side by side, with each token's place in the text."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self._detokenizer, self._offset = Detokenizer(tokenizer, prompt), 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def echo(self, text: str, scores: Sequence[Draw]) -> None:
        """Adds the prompt, whose first token follows nothing, and so has no probability."""
        detokenizer, offset = Detokenizer(self._tokenizer, []), 0
        for token, draw in zip(self._prompt, [None, *scores], strict=True):
            self._add(token, draw, min(offset, len(text)))
            if self._tokenizer.token_bytes.is_text(token):
                offset += len(detokenizer.add(token))
            elif text.startswith(spelling := _text_of(self._tokenizer, token), offset):
                offset += len(spelling)  # BOS may have been added, and is then not in the text.
        self._offset = len(text)

    def take(self, draws: Iterable[Draw]) -> dict[str, list[Any]]:
        """Of these, and of an echo that was not yet taken."""
        for draw in draws:
            self._add(draw.token, draw, self._offset)
            self._offset += len(self._detokenizer.add(draw.token))
        rows, self._rows = self._rows, []
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {name: [row[place] for row in rows] for place, name in enumerate(names)}

    def _add(self, token: int, draw: Draw | None, offset: int) -> None:
        text = _text_of(self._tokenizer, token)
        if draw is None:
            self._rows.append((text, None, None, offset))
            return
        top: dict[str, float] = {}
        for other, logprob in [*draw.top_logprobs.items(), (token, draw.logprob)]:
            top.setdefault(_text_of(self._tokenizer, other), max(logprob, _LEAST))
        self._rows.append((text, max(draw.logprob, _LEAST), top, offset))
