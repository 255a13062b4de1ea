"""Turns tokens, as they come, into text that will not have to be taken back."""

from collections.abc import Sequence

from jaxops._models import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes each token beside those before it, since a token's text can depend on them.

    Args:
        context: The tokens that the text follows. SentencePiece drops the space that starts a
            text, which a continuation has to keep.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._context = [] if _BROKEN in tokenizer.decode(context) else list(context)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The new text, or nothing while a character is incomplete."""
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_BROKEN):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class StopFilter:
    """Passes text on up to the first stop string, holding back what might begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        text = self.held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.held, self.stopped = "", True
            return text[: min(found)]
        starts = (
            i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)
        )
        end = next(starts, len(text))
        self.held = text[end:]
        return text[:end]
