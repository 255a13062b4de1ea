"""Makes one text of what flags such as `-p` and `-f` give."""

import re
from collections.abc import Iterable
from pathlib import Path

from jaxops._cli import text_file

_ESCAPE = re.compile(r"""\\[nrt'"\\]|(?:\\x[0-9a-fA-F]{2})+""")


def join(parts: Iterable[str | Path], escape: bool = False, required: bool = False) -> str:
    """Puts a blank line between the parts. If they are `required`, an empty file is refused."""
    text = "\n\n".join(_read(part, required) if isinstance(part, Path) else part for part in parts)
    return _ESCAPE.sub(_unescaped, text) if escape else text


def _read(path: Path, required: bool) -> str:
    text = text_file.read(path).removesuffix("\n")  # An editor's, which llama.cpp drops too.
    if required and not text:
        raise ValueError(f"the prompt from {text_file.name_of(path)} is empty")
    return text


def _unescaped(escape: re.Match[str]) -> str:
    try:
        return escape[0].encode().decode("unicode_escape").encode("latin-1").decode()
    except UnicodeDecodeError:
        raise ValueError(f"-e: the bytes {escape[0]:.40} are not UTF-8") from None
