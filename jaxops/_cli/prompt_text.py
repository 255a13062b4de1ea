"""Makes one text of what flags such as `-p` and `-f` give."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxops._cli import text_file

_ESCAPE = re.compile(r"""\\[nrt'"\\]|(?:\\x[0-9a-fA-F]{2})+""")


def join(
    parts: Sequence[str | Path],
    escape: bool = False,
    *,
    required: bool = False,
    keep_ending: bool = False,
) -> str:
    """Puts a blank line between the parts.

    Args:
        required: Refuses an empty file.
        keep_ending: A file that comes last keeps its last newline, which a model may continue.
    """
    text = "\n\n".join(
        _read(part, required, keep_ending and number == len(parts))
        if isinstance(part, Path)
        else part
        for number, part in enumerate(parts, start=1)
    )
    return _ESCAPE.sub(_unescaped, text) if escape else text


def _read(path: Path, required: bool, keep_ending: bool) -> str:
    text = text_file.read(path)
    if required and text in ("", "\n"):
        raise ValueError(f"the prompt from {text_file.name_of(path)} is empty")
    return text if keep_ending else text.removesuffix("\n")


def _unescaped(escape: re.Match[str]) -> str:
    try:
        return escape[0].encode().decode("unicode_escape").encode("latin-1").decode()
    except UnicodeDecodeError:
        raise ValueError(f"-e: the bytes {escape[0]:.40} are not UTF-8") from None
