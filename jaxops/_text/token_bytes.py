"""The bytes that each token stands for.

The `tokenizers` library decodes only to whole text. It cannot give half a character, it replaces a
whole run of byte tokens if one is out of place, and it garbles added tokens such as "café".
"""

import re

import tokenizers

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), start=256))


class TokenBytes:
    """Asks a tokenizer's decoder about each token once.

    Args:
        added_are_literal: Whether an added token is its own spelling, whatever the decoder says.
    """

    def __init__(self, backend: tokenizers.Tokenizer, added_are_literal: bool) -> None:
        self._backend = backend
        self._join = backend.decoder.decode if backend.decoder else " ".join
        self._added = backend.get_added_tokens_decoder()
        self._added_are_literal = added_are_literal
        self._known: dict[tuple[int, bool], bytes] = {}

    def spelling(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def is_text(self, token: int) -> bool:
        """Padding is not, nor the ids that round a model's vocabulary up, nor special tokens."""
        return token >= 0 and bool(self.spelling(token)) and not self.is_special(token)

    def of(self, token: int, starts_text: bool) -> bytes:
        """SentencePiece drops the space of a token that `starts_text`."""
        if (token, starts_text) not in self._known:
            self._known[token, starts_text] = self._find(token, starts_text)
        return self._known[token, starts_text]

    def _find(self, token: int, starts_text: bool) -> bytes:
        spelling, is_added = self.spelling(token), token in self._added
        if is_added and self._added_are_literal:
            return spelling.encode()
        # Between two letters, a token is spared what the decoder does to the ends of a text.
        before = [] if starts_text else ["a"]
        text = self._join([*before, spelling, "a"]).removeprefix("".join(before))
        text = text.removesuffix(self._join(["a", "a"])[1:])
        if _BROKEN not in text or _BROKEN in spelling:
            return text.encode()
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        if is_added and len(spelling) > 1:
            return spelling.encode()
        return spelling.translate(_BYTE_OF).encode("latin-1")
