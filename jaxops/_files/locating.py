"""Finds the files that a user names, on this machine or on the hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from jaxops._files.huggingface import layout

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)  # It names a file in the cache.


def model(
    source: str | os.PathLike[str], revision: str | None, check: Callable[[Path], object]
) -> Path:
    """A folder or a file, downloaded if need be. `check` is as for `hub.download`."""
    if isinstance(found := _path_or_id(source, revision), Path):
        return found
    from jaxops._files import hub  # Slow to import, and local files do not need it.

    return hub.download(found[1], found[2], revision or "main", check)


def adapter(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A folder with both of PEFT's files."""
    found = _path_or_id(source, revision)
    if not isinstance(found, Path):
        from jaxops._files import hub

        if found[2]:
            raise ValueError(f"an adapter's hub id takes no type, got {source}")
        return hub.download_adapter(found[1], revision or "main")
    if not found.is_dir():
        raise ValueError(f"{source} is a file; an adapter is named by the folder of PEFT's files")
    layout.check_adapter(str(found), os.listdir(found))
    return found


def _path_or_id(source: str | os.PathLike[str], revision: str | None) -> Path | re.Match[str]:
    path = Path(os.path.expanduser(source))
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise ValueError(f"revision must name a branch, a tag or a commit; got {revision!r:.80}")
    if path.exists():
        if revision:
            raise ValueError(f"{source} is on this machine, so it has no revision {revision!r:.80}")
        return path
    if path.suffix == ".gguf":
        raise FileNotFoundError(f"{source} does not exist")
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not match:
        raise FileNotFoundError(f"{source} is neither a folder nor a hub id such as owner/name")
    return match
