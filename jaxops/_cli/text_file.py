"""Reads text from a file or stdin. A byte-order mark is dropped, and CRLF and CR become LF."""

import codecs
import contextlib
import fcntl
import io
import sys
import termios
from collections.abc import Iterator
from pathlib import Path

STDIN = Path("-")
_MAX_SIZE = 16 << 20


def _is_stdin(path: Path) -> bool:
    return path in (STDIN, Path("/dev/stdin"))


def name_of(path: Path) -> str:
    return "stdin" if _is_stdin(path) else str(path)


def read(path: Path) -> str:
    with contextlib.nullcontext(sys.stdin.buffer) if _is_stdin(path) else path.open("rb") as file:
        data = file.read(_MAX_SIZE + 1)
    name = name_of(path)
    _check_size(len(data), name)
    try:
        return _checked(data.decode(_encoding(data)), name)
    except UnicodeDecodeError as error:
        raise _not_text(name, f"see byte {error.start}") from None


def lines(path: Path) -> Iterator[str]:
    """Of a file of any size. Bytes that are not UTF-8 are escaped, and spoil only their line."""
    data = sys.stdin.buffer.read() if _is_stdin(path) else path.read_bytes()
    try:
        yield from io.TextIOWrapper(io.BytesIO(data), _encoding(data), errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise _not_text(name_of(path), error.reason) from None


def stdin_lines() -> Iterator[str]:
    """Each line as soon as it has come, without its ending."""
    if isinstance(sys.stdin, io.TextIOWrapper) and isinstance(sys.stdin.buffer, io.BufferedReader):
        encoding = _encoding(sys.stdin.buffer.peek())
        sys.stdin.reconfigure(encoding=encoding, errors="strict", newline=None)
    try:
        while line := sys.stdin.readline(_MAX_SIZE + 1):
            _check_size(len(line), "a line of stdin")
            yield _checked(line, "stdin").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise _not_text("stdin", error.reason) from None


def stdin_has_unread_text() -> bool:
    """It takes none, since the rest of a shell's loop may be meant to read it."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except OSError:  # Such as /dev/null.
        return False


def _encoding(start: bytes) -> str:
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_wide else "utf-8-sig"


def _check_size(size: int, name: str) -> None:
    if size > _MAX_SIZE:
        raise ValueError(f"{name} is larger than the limit of {_MAX_SIZE >> 20} MiB")


def _checked(text: str, name: str) -> str:
    if "\0" in text:
        raise _not_text(name, "it holds NUL characters")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(name: str, evidence: str) -> ValueError:
    return ValueError(
        f"{name} is not UTF-8 text: {evidence}. If it is UTF-32, UTF-16 with no byte-order mark, "
        f"or in a code page, save it as UTF-8"
    )
