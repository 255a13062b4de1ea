"""Keeps the spellings of special tokens in a message from being read as those tokens."""

import functools
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_DELETION = re.compile(r"""replace\(\s*(['"])([^'"]{1,99})\1\s*,\s*(?:''|"")\s*\)""")


class Disguise:
    """Swaps the spellings of special tokens for digits that no text holds, and back.

    So it does with a part of one that the template could complete, as in `<function={{ name }}>`.

    Args:
        markers: Added tokens that are not special, and are hidden all the same.
    """

    def __init__(
        self, special_tokens: Iterable[str], markers: Iterable[str], template: str
    ) -> None:
        self._special = _spellings_of(special := tuple(special_tokens))
        self._spellings, self._template = _spellings_of((*special, *markers)), template
        # Digits pass unchanged through a template's filters.
        self._prefix = f"{secrets.randbits(96):030}"
        self._any_code = re.compile(self._prefix + r"\d{10}")
        self._codes: dict[str, str] = {}
        deleted = "|".join(re.escape(_unescaped(x[2])) for x in _DELETION.finditer(template))
        deleted = f"(?:{deleted or '(?!)'})"
        # Not within a tag such as </think>, which the template may also look for.
        self._before_deleted = re.compile(rf"(?<=\S)(?={deleted}\S)(?!(?<=<){deleted}>)")

    def hide(self, value: Any) -> Any:
        """A copy of JSON's types. A value of another type becomes text."""
        if isinstance(value, Mapping):
            return {self._hide_key(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [self.hide(item) for item in value]
        if isinstance(value, int | float | None):
            return value
        return self._hide_text(value if isinstance(value, str) else str(value), self._spellings)

    def hide_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Instructions may show the model its markers, and its own words may hold them."""
        if message["role"] not in ("system", "developer", "assistant"):
            return self.hide(message)
        content = self._hide_text(message["content"], self._special)
        return self.hide({**message, "content": ""}) | {"content": content}

    def is_in(self, text: str) -> bool:
        return bool(self._any_code.search(text))

    def show(self, text: str) -> str:
        hidden = {code: part for part, code in self._codes.items()}
        return self._any_code.sub(lambda match: hidden[match[0]], text)

    def _code(self, part: str) -> str:
        return self._codes.setdefault(part, f"{self._prefix}{len(self._codes):010}")

    def _hide_text(self, text: str, spellings: "_Spellings") -> str:
        text = spellings.whole.sub(lambda match: self._code(match[0]), text)
        # What a template deletes from the middle of a word must not join the halves of a spelling.
        text = self._before_deleted.sub(lambda _: self._code(""), text)
        core = text.strip()  # A template may trim it.
        sizes = range(1, min(spellings.longest, len(core)) + 1)
        if head := next((core[:n] for n in sizes if core[:n] in spellings.endings), ""):
            text = text.replace(head, self._code(head), 1)
            core = text.strip()
        if tail := next((core[-n:] for n in sizes if core[-n:] in spellings.beginnings), ""):
            text = self._code(tail).join(text.rsplit(tail, 1))
        return text

    def _hide_key(self, key: Any) -> Any:
        """Some templates write a key as a tag. One that they look up must stay as it is."""
        if key in self._spellings.tag_names:
            name = re.escape(key)
            if not re.search(rf"""\.{name}\b|['"]{name}['"]""", self._template):
                return self._code(key)
        return self.hide(key)


def _unescaped(literal: str) -> str:
    """As Jinja reads a string."""
    return literal.encode("ascii", "backslashreplace").decode("unicode-escape", "replace")


class _Spellings:
    def __init__(self, spellings: tuple[str, ...]) -> None:
        self.whole = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self.longest = max(map(len, spellings), default=0)
        # Others would begin or end common words, which a template may look for.
        bracketed = [x for x in spellings if not (x[:1].isalnum() or x[-1:].isalnum())]
        self.beginnings = {x[:n] for x in bracketed for n in range(1, len(x))}
        self.endings = {x[n:] for x in bracketed for n in range(1, len(x))}
        self.tag_names = {x[1:-1].removeprefix("/") for x in bracketed}


_spellings_of = functools.lru_cache(maxsize=8)(_Spellings)
