"""Finds the tensors in a folder's safetensors files."""

import json
from pathlib import Path

import jax.numpy as jnp
import safetensors

from jaxops._models.huggingface.fields import Fields
from jaxops._models.storage import StoredTensor

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = {
            name: (path, start, entry)
            for path in _files(folder)
            for start, header in [_header(path)]
            for name, entry in header.items()
        }

    def tensor(self, *spellings: str, shape: tuple[int, ...]) -> StoredTensor:
        """The tensor that has one of these names, which must be of this shape."""
        name = next((name for name in spellings if name in self._entries), None)
        if name is None:
            raise ValueError(f"the tensor {spellings[0]} is missing from {self._folder}")
        path, start, entry = self._entries[name]
        if tuple(entry["shape"]) != shape:
            raise ValueError(
                f"the tensor {name} is {entry['shape']}, but config.json implies {list(shape)}"
            )
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"the tensor {name} is {entry['dtype']}, not F32, BF16 or F16")
        dtype = jnp.dtype(_DTYPES[entry["dtype"]])
        return StoredTensor(path, start + entry["data_offsets"][0], shape, dtype)

    @property
    def nbytes(self) -> int:
        offsets = (entry["data_offsets"] for _, _, entry in self._entries.values())
        return sum(end - start for start, end in offsets)


def _files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"{folder} has neither {_SINGLE} nor {_INDEX}")
    names = Fields.read(folder / _INDEX).section("weight_map").values.values()
    for name in names:
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{_INDEX} names {name!r}, which is not a file in its own folder")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}, which {_INDEX} names")
    return [folder / name for name in sorted(set(names))]


def _header(path: Path) -> tuple[int, dict[str, dict]]:
    """Where a file's data starts, and its tensors' entries.

    The library checks the file but gives no offsets, and its own reads would map the whole file
    and copy each tensor twice.
    """
    try:
        with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
            names = checked.keys()
            return 8 + size, {name: header[name] for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from None
