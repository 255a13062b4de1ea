"""Finds whole models in the hub's cache, where each commit has a folder of what was fetched."""

import contextlib
from pathlib import Path

from huggingface_hub import constants

from jaxops._files.gguf import multipart
from jaxops._files.hub import choice
from jaxops._files.huggingface import layout


def find(repo: str, tag: str | None, revision: str) -> Path | None:
    """What the hub would offer if it had only the cached files, each at its latest commit."""
    snapshots = _snapshots(_root(repo), revision)
    if tag is None and (folder := next(filter(_has_safetensors, snapshots), None)):
        return folder
    files = {
        path.relative_to(snapshot).as_posix(): path
        for snapshot in reversed(snapshots)
        for path in snapshot.rglob("*.gguf")
        if all(part.is_file() for part in multipart.files(path))
    }
    try:
        name = choice.gguf_file(repo, files, tag)
    except (FileNotFoundError, ValueError):
        return None
    return files[name] if name else None


def find_adapter(repo: str, revision: str) -> Path | None:
    snapshots = _snapshots(_root(repo), revision)
    whole = (x for x in snapshots if all((x / name).is_file() for name in layout.ADAPTER_FILES))
    return next(whole, None)


def mark_latest(repo: str, revision: str, sha: str) -> None:
    """The library notes where a branch is only when it is asked for a file by that branch."""
    ref = _root(repo) / "refs" / revision  # Without one, a pinned commit could pass for main.
    with contextlib.suppress(OSError):  # The cache may be read-only.
        if not ref.exists() or ref.read_text() != sha:
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(sha)


def _root(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").expanduser()


def _snapshots(root: Path, revision: str) -> list[Path]:
    """The latest first, and without those of other branches, which are other models."""
    refs = {path: path.read_text() for path in root.glob("refs/**/*") if path.is_file()}
    if revision != "main":
        return [root / "snapshots" / refs.get(root / "refs" / revision, revision)]
    main = refs.get(root / "refs" / "main")
    others = set(refs.values()) - {main}
    found = [path for path in root.glob("snapshots/*") if path.name not in others]
    return sorted(found, key=lambda path: (path.name == main, path.stat().st_mtime), reverse=True)


def _has_safetensors(snapshot: Path) -> bool:
    try:
        layout.weights(snapshot)
    except (FileNotFoundError, ValueError):
        return False
    return (snapshot / "config.json").is_file()
