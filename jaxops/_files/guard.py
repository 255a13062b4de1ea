"""Guards the reading of a model's files, which are opened many times and one after another."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_TICK_SECONDS = 0.01  # Of the clock that dates files.


class _Version(NamedTuple):
    device: int
    inode: int
    size: int
    modified: float
    changed: float  # Unlike `modified`, no tool can set it back.


@contextlib.contextmanager
def guarded(paths: Iterable[Path]) -> Iterator[None]:
    """Raises if one of these files is a stand-in, or changes, appears or goes meanwhile."""
    before = {}
    for path in paths:
        before[path] = _version(path)
        _check_is_real(path)
    # A second write within the tick of the last one would leave the dates as they are.
    latest = max((version.changed for version in before.values() if version), default=0)
    if 0 <= (age := time.time() - latest) < _TICK_SECONDS:
        time.sleep(_TICK_SECONDS - age)
    try:
        yield
    except (ValueError, OSError):
        _check_unchanged(before)  # Or the file would be blamed for damage that it does not have.
        raise
    _check_unchanged(before)


def _version(path: Path) -> _Version | None:
    if not path.exists():
        return None
    found = path.stat()
    return _Version(found.st_dev, found.st_ino, found.st_size, found.st_mtime, found.st_ctime)


def _check_unchanged(before: dict[Path, _Version | None]) -> None:
    for path, version in before.items():
        if _version(path) != version:
            raise ValueError(f"{path} changed while it was read; try again once it is written")


def _check_is_real(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which does not exist")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError(
                    f"{path} is a Git LFS pointer, not the file itself; "
                    "install Git LFS, and run `git lfs pull` in its repository"
                )
