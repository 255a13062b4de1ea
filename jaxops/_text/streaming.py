"""Turns tokens, as they come, into text that will not have to be taken back."""

import codecs
from collections.abc import Collection, Sequence

from jaxops._text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # In bytes.


class Detokenizer:
    """Gives each character as soon as its last byte has come.

    Args:
        context: The tokens that the text follows. SentencePiece drops the space that starts a
            text, which a continuation has to keep, and the context may end within a character.
        markers: The spellings of the special tokens that count as text.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int], markers: Collection[str] = ()
    ) -> None:
        special = tokenizer.special_tokens
        self._markers = {special[marker]: marker for marker in markers if marker in special}
        self._bytes = tokenizer.token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._starts_text = True
        self._context_remains = ""
        for token in list(filter(self._bytes.is_text, context))[-_LONGEST_CHARACTER:]:
            self.add(token)
        # What the context's last bytes become if nothing completes them. It is not the reply's.
        self._context_remains = self._utf8.getstate()[0].decode(errors="replace")

    def add(self, token: int) -> str:
        """The new text, which is none for a special token other than a marker."""
        if token in self._markers:
            return self.rest() + self._markers[token]
        if not self._bytes.is_text(token):
            return ""
        piece, self._starts_text = self._bytes.of(token, self._starts_text), False
        return self._own(self._utf8.decode(piece))

    def rest(self) -> str:
        """What a last, incomplete character becomes."""
        return self._own(self._utf8.decode(b"", final=True))

    def _own(self, text: str) -> str:
        if text:
            text, self._context_remains = text.removeprefix(self._context_remains), ""
        return text


class StopFilter:
    """Passes text on up to the first stop string, holding back what might begin one.

    Args:
        tokenizer: Its special tokens are no part of the text, but a stop string may hold them.
        markers: The spellings of those that come as text.
    """

    def __init__(
        self,
        stops: Sequence[str],
        tokenizer: Tokenizer | None = None,
        markers: Collection[str] = (),
    ) -> None:
        special = tokenizer.special_tokens if tokenizer and stops else {}
        special = {text: token for text, token in special.items() if text not in markers}
        marked = [stop for stop in stops if any(spelling in stop for spelling in special)]
        if tokenizer:  # A model of SentencePiece's may write a space after a special token.
            encoded = [tokenizer.encode(stop, add_special_tokens=False) for stop in marked]
            marked += [tokenizer.decode(ids, skip_special_tokens=False) for ids in encoded]
        self._spellings = {token: text for text, token in special.items()} if marked else {}
        self._in_text, self._in_tokens = _Search(stops), _Search(marked)
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        self._in_text.add(text, is_text=True)
        self._in_tokens.add(text, is_text=True)
        return self._release(self.held + text)

    def add_special(self, token: int) -> str:
        """Takes note of `token`, if it is a special one."""
        self._in_tokens.add(self._spellings.get(token, ""), is_text=False)
        return self._release(self.held)

    def _release(self, text: str) -> str:
        searches = self._in_text, self._in_tokens
        found = [search for search in searches if search.found]
        end = len(text) - max(search.held_text for search in found or searches)
        self.held, self.stopped = "" if found else text[end:], bool(found)
        return text[:end]


class _Search:
    """Holds what has come since the start of the first stop string, or of what might become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._is_text = b""  # For each character that is held.
        self.found = False

    @property
    def held_text(self) -> int:
        """How many of the characters belong to the reply's text."""
        return self._is_text.count(True)

    def add(self, new: str, is_text: bool) -> None:
        held = self._held + new
        matches = [held.index(stop) for stop in self._stops if stop in held]
        beginnings = (
            i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops)
        )
        start = min(matches) if matches else next(beginnings, len(held))
        self._is_text = (self._is_text + bytes([is_text]) * len(new))[start:]
        self._held, self.found = held[start:], bool(matches)
