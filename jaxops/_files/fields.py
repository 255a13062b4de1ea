"""Typed reading of JSON files and GGUF metadata, with errors that name the file and the key."""

import json
import reprlib
from pathlib import Path
from typing import Any, NoReturn

MAX_LAYERS = 4096
MAX_HEAD_DIM = 4096
MAX_LISTING_BYTES = 48 << 20  # Of JSON that lists tokens or tensors.
_MAX_LISTED = 2_100_000  # 262,144 tokens make 1.9 million items, as do 125,000 tensors.
_MAX_BYTES = 8 << 20  # Parsed, JSON can take thirty times its size.
_MAX_COUNT = 2**31 - 1


def read_text(path: Path, most: int = _MAX_BYTES) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    if path.stat().st_size > most:
        raise ValueError(f"{path} is larger than the limit of {most >> 20} MiB")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None


def check_listing(path: Path, text: str) -> None:
    """Parsers take hundreds of bytes for each item, and abort the process if they get none."""
    if text.count(",") + text.count("[") + 8 * text.count("{") > _MAX_LISTED:
        raise ValueError(f"{path} has more items than the limit of about {_MAX_LISTED}")


def read_listing(path: Path) -> str:
    check_listing(path, text := read_text(path, MAX_LISTING_BYTES))
    return text


def _untag(value: dict[str, Any]) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


class Fields:
    """Values by their keys. A key that is null counts as missing."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Fields":
        return cls.parse(path, "{}" if optional and not path.exists() else read_text(path))

    @classmethod
    def parse(cls, path: Path, text: str) -> "Fields":
        try:
            values = json.loads(text, object_hook=_untag)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error!s:.200}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return cls(values, path.name)

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def refuse(self, key: str, expected: str) -> NoReturn:
        if self.get(key) is None:
            raise ValueError(f"{self.origin} has no {key}")
        value = reprlib.repr(self.values[key])
        raise ValueError(f"{self.origin}: {key} must be {expected}, got {value:.80}")

    def expect(self, key: str, *harmless: Any) -> None:
        """Refuses a setting that is not implemented, unless its value makes it do nothing."""
        if self.get(key) is not None and self.values[key] not in harmless:
            value = reprlib.repr(self.values[key])
            raise ValueError(f"{self.origin}: {key!s:.80} = {value:.80} is not supported")

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"an integer from {least} to {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-18 <= value <= 1e18:
            self.refuse(key, "a positive number from 1e-18 to 1e18")
        return float(value)

    def scale(self, key: str, default: float) -> float:
        """A positive number, or 0 for the default."""
        return self.positive(key) if self.get(key) else default

    def flag(self, key: str, default: bool = False) -> bool:
        return self._typed(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, str, "text")

    def items(self, key: str, *kinds: type, default: list | None = None) -> list:
        values = self.get(key, default)
        if not isinstance(values, list) or not set(map(type, values)) <= set(kinds):
            self.refuse(key, f"a list of {kinds[0].__name__}")
        return values

    def section(self, key: str) -> "Fields":
        return Fields(self._typed(key, {}, dict, "an object"), f"{self.origin}'s {key}")

    def _typed(self, key: str, default: Any, kind: type, expected: str) -> Any:
        value = self.get(key, default)
        if not isinstance(value, kind):
            self.refuse(key, expected)
        return value
