"""Model files that are slow to make, kept in the user's cache folder."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from jaxops._models.saving import save_gguf


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The file or folder `name`, which `write` makes the first time."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxops-bench")
    if not (root / name).exists():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as unfinished:
            write(Path(unfinished, name))
            Path(unfinished, name).rename(root / name)
    return root / name


def gguf(source: str | Path, mix: str) -> Path:
    return cached(f"{Path(source).name}.{mix}.gguf", lambda path: save_gguf(source, path, mix))
