"""Keeps the spellings of special tokens in a message from being read as those tokens."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any


class Disguise:
    """Swaps the spellings of special tokens for digits that no text holds, and back."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        # Digits pass unchanged through a template's filters.
        prefix = f"{secrets.randbits(96):030}"
        self._codes = {text: f"{prefix}{token:010}" for text, token in special_tokens.items()}
        self._spellings = {code: text for text, code in self._codes.items()}
        self._any_spelling = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")
        self._any_code = re.compile(prefix + r"\d{10}")

    def hide(self, value: Any) -> Any:
        """A copy of JSON's types. A value of another type becomes text."""
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [self.hide(item) for item in value]
        if isinstance(value, int | float | None):
            return value
        text = value if isinstance(value, str) else str(value)
        return self._any_spelling.sub(lambda match: self._codes[match[0]], text)

    def is_in(self, text: str) -> bool:
        return bool(self._any_code.search(text))

    def show(self, text: str) -> str:
        return self._any_code.sub(lambda match: self._spellings[match[0]], text)
