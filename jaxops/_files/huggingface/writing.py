"""Writes the files of a model or an adapter into a folder, all of them or none."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxops._files.tensors import FLOATS


class Lazy(NamedTuple):
    """An array of floats that is in memory only while it is written."""

    shape: tuple[int, ...]
    dtype: np.dtype
    values: Callable[[], np.ndarray]

    @classmethod
    def of(cls, x: np.ndarray) -> "Lazy":
        return cls(x.shape, x.dtype, lambda: x)


def safetensors(path: Path, tensors: Mapping[str, Lazy]) -> None:
    """The library would need all of them in memory at once."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # Keeps each aligned.
    kinds = {dtype: kind.upper() for kind, dtype in FLOATS.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape, dtype, _ = tensors[name]
        offsets = end, (end := end + math.prod(shape) * dtype.itemsize)
        header[name] = {"dtype": kinds[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(np.ascontiguousarray(tensors[name].values()).view(np.uint8).data)


def settings(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", "utf-8")


@contextlib.contextmanager
def replacing_files(folder: Path, key: str, old: Collection[str]) -> Iterator[Path]:
    """An empty folder, whose files replace the `old` ones of `folder` if the block succeeds.

    The `key` file, without which nothing loads, is the first to go and the last to come.
    """
    if os.path.lexists(folder) and not folder.is_dir():
        raise FileExistsError(f"{folder} exists, and is not a folder")
    old = [name for name in old if os.path.lexists(folder / name)]
    is_earlier = key in old and any(".safetensors" in name for name in old)
    if strays := [name for name in old if (folder / name).is_dir() or not is_earlier]:
        raise FileExistsError(
            f"{folder / min(strays)} exists, and is no part of an earlier save; use another folder"
        )
    is_new = not folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory("", ".jaxops-", folder.parent if is_new else folder) as root:
        (new := Path(root, "new")).mkdir()
        yield new
        for path in new.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        leaving = sorted(old, key=lambda name: name != key)
        coming = sorted(os.listdir(new), key=lambda name: name == key)
        moves = [(folder / name, Path(root, f"old-{Path(name).name}")) for name in leaving]
        moves += [(new / name, folder / name) for name in coming]
        _move_all([(new, folder)] if is_new else moves)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    def undo(source: Path, target: Path) -> None:
        if not os.path.lexists(source):
            target.rename(source)

    with contextlib.ExitStack() as done:
        for source, target in moves:
            done.callback(undo, source, target)
            source.rename(target)
        done.pop_all()
