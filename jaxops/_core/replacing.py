"""Writes a file so that nobody ever sees half of it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends without an error.

    As with `open`, a link's target is written, and a file keeps its permissions.
    """
    if path.is_symlink():
        path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    if os.path.lexists(path) and not path.is_file():
        raise FileExistsError(f"{path} exists, and is not a regular file")
    with tempfile.TemporaryDirectory(prefix=".jaxops-", dir=path.parent) as folder:
        unfinished = Path(folder, "unfinished")
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, unfinished)
        unfinished.replace(path)
