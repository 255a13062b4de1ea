"""Reads the text that `-f` names."""

import codecs
from pathlib import Path

_MAX_BYTES = 16 << 20


def read(path: Path) -> str:
    """Drops a byte-order mark, and reads CRLF as LF."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {_MAX_BYTES >> 20} MiB")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: see byte {error.start}") from None
    return text.replace("\r\n", "\n")
