"""The layout of a GGUF file: typed values by their keys, a table of tensors, and their data."""

import dataclasses
import functools
import itertools
import math
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NoReturn

import numpy as np

from jaxops._files import tensors
from jaxops._files.fields import Fields
from jaxops._files.tensors import Tensor

# Numbers are NumPy's, so that they keep their type.
Value = str | list[str] | np.generic | np.ndarray

_MAGIC, _VERSION, _ALIGNMENT = b"GGUF", 3, 32
_MAX_HEADER_BYTES = 32 << 20
_MAX_ELEMENTS = 1 << 21  # In all of the arrays together.
_MAX_ENTRIES = 1 << 16  # Keys, and tensors.
_BLOCK_BYTES = 1 << 13
_LENGTH = struct.Struct("<Q").unpack_from

_STRING, _ARRAY = 8, 9
_CODES = ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", None, None, "u8", "i8", "f8"]
_NUMBERS = {type_id: np.dtype(f"<{code}") for type_id, code in enumerate(_CODES) if code}
_NUMBER_IDS = {dtype: type_id for type_id, dtype in _NUMBERS.items()}
# ggml's tensor types in the order of their ids, with those that jaxops cannot run.
_TYPE_NAMES = """
    f32 f16 q4_0 q4_1 q4_2 q4_3 q5_0 q5_1 q8_0 q8_1
    q2_k q3_k q4_k q5_k q6_k q8_k iq2_xxs iq2_xs iq3_xxs iq1_s
    iq4_nl iq3_s iq2_s iq4_xs i8 i16 i32 i64 f64 iq1_m
    bf16 q4_0_4_4 q4_0_4_8 q4_0_8_8 tq1_0 tq2_0 iq4_nl_4_4 iq4_nl_4_8 iq4_nl_8_8 mxfp4
    nvfp4 q1_0 q2_0 f8_e4m3
"""
_TYPES = _TYPE_NAMES.split()


@dataclasses.dataclass(frozen=True)
class Container:
    metadata: dict[str, Value]
    tensors: dict[str, Tensor]

    def fields(self, origin: str) -> Fields:
        plain = {
            key: value if isinstance(value, str | list) else value.tolist()
            for key, value in self.metadata.items()
        }
        return Fields(plain, origin)


def read(path: Path) -> Container:
    """Reads the header, and checks that each tensor has its own place within the file."""
    if not path.is_file():
        raise ValueError(f"{path} is neither a folder nor a regular file")
    with path.open("rb") as file:
        return _Parser(path, file).container()


def may_be_at(path: Path) -> bool:
    """Whether a file begins as GGUF does, or is empty."""
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) in (_MAGIC, b"")


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = path.stat().st_size
        self._bytes_left = min(self._size, _MAX_HEADER_BYTES)
        self._elements_left = _MAX_ELEMENTS

    def container(self) -> Container:
        start = self._take(min(self._size, len(_MAGIC)))
        if start != _MAGIC:
            self._refuse(
                f"is not a GGUF file: it starts with {start + self._file.read(20)!r}. "
                "A model in safetensors is named by its folder"
            )
        version = self._integer(4)
        if version not in (2, 3):
            kind = f"version {version}" if version < 1 << 24 else "big-endian"
            self._refuse(f"is {kind} GGUF; only little-endian versions 2 and 3 are supported")
        tensor_count, key_count = self._integer(8), self._integer(8)
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            self._refuse(
                f"claims {tensor_count} tensors and {key_count} keys; the limit is {_MAX_ENTRIES}"
            )
        metadata = {self._string(): self._value() for _ in range(key_count)}
        table = {self._string(): self._description() for _ in range(tensor_count)}
        if (len(table), len(metadata)) != (tensor_count, key_count):
            self._refuse("is damaged: a key or a tensor comes twice")

        alignment = metadata.pop("general.alignment", np.uint32(_ALIGNMENT))
        if not isinstance(alignment, np.uint32) or int(alignment).bit_count() != 1:
            self._refuse("is damaged: general.alignment is no power of two")
        data = self._file.tell() + -self._file.tell() % int(alignment)
        found = {name: self._tensor(name, data, *entry) for name, entry in table.items()}
        self._check_places(sorted((data + table[x][-1], found[x].nbytes, x) for x in table))
        return Container(metadata, found)

    def _description(self) -> tuple[tuple[int, ...], int, int]:
        rank = self._integer(4)
        if not 1 <= rank <= 4:
            self._refuse(f"is damaged: a tensor has {rank} dimensions")
        shape = tuple(self._integer(8) for _ in range(rank))[::-1]
        return shape, self._integer(4), self._integer(8)

    def _tensor(
        self, name: str, data: int, shape: tuple[int, ...], type_id: int, at: int
    ) -> Tensor:
        kind = _TYPES[type_id] if type_id < len(_TYPES) else str(type_id)
        if kind not in tensors.KINDS:
            known = ", ".join(known.upper() for known in _TYPES if known in tensors.KINDS)
            self._refuse(
                f"has {name!r:.80} in the type {kind.upper()}, which is not supported; "
                f"the supported types are {known}"
            )
        if not math.prod(shape) or shape[-1] % tensors.block_size(kind):
            self._refuse(f"is damaged: {name!r:.80} cannot be {list(shape)} in {kind.upper()}")
        return Tensor(shape, kind, functools.partial(tensors.read_rows, self._path, data + at))

    def _check_places(self, places: list[tuple[int, int, str]]) -> None:
        for start, size, name in places:
            if start + size > self._size:
                self._refuse(
                    f"is truncated: it has {self._size} bytes, "
                    f"and the tensor {name!r:.80} ends at {start + size}"
                )
        # Or a small file could ask for any amount of memory.
        for (start, size, name), (next_start, _, _) in itertools.pairwise(places):
            if start + size > next_start:
                self._refuse(f"is damaged: the tensor {name!r:.80} overlaps the next one")

    def _value(self) -> Value:
        type_id = self._integer(4)
        if type_id == _STRING:
            return self._string()
        if type_id != _ARRAY:
            return self._numbers(type_id, 1)[0]
        type_id, count = self._integer(4), self._integer(8)
        self._elements_left -= count
        if self._elements_left < 0:
            self._refuse(f"has an array of {count}; the limit for all together is {_MAX_ELEMENTS}")
        if type_id == _STRING:
            return self._strings(count)
        return self._numbers(type_id, count)

    def _numbers(self, type_id: int, count: int) -> np.ndarray:
        if type_id not in _NUMBERS:
            self._refuse(f"has a value of the type {type_id}, which is unknown or a nested array")
        return np.frombuffer(self._take(count * _NUMBERS[type_id].itemsize), _NUMBERS[type_id])

    def _strings(self, count: int) -> list[str]:
        """A vocabulary is most of a header, so this reads many at once."""
        texts: list[str] = []
        while len(texts) < count:
            texts.append(self._string())  # Whatever its length, and it reports any damage.
            block, used = self._file.read(min(self._bytes_left, _BLOCK_BYTES)), 0
            for _ in range(count - len(texts)):
                start = used + 8
                if start > len(block) or (end := start + _LENGTH(block, used)[0]) > len(block):
                    break
                texts.append(block[start:end].decode("utf-8", "replace"))
                used = end
            self._bytes_left -= used
            self._file.seek(used - len(block), os.SEEK_CUR)
        return texts

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left >= 0:
            return self._file.read(size)
        if self._file.tell() + size > self._size:
            self._refuse("is truncated or damaged: it ends within its header")
        self._refuse(f"has a header over the limit of {_MAX_HEADER_BYTES >> 20} MiB")

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self._path} {reason}")


def write(file: BinaryIO, container: Container, progress: Callable[[float], object]) -> None:
    def pad() -> None:
        file.write(bytes(-file.tell() % _ALIGNMENT))

    counts = len(container.tensors), len(container.metadata)
    file.write(_MAGIC + struct.pack("<IQQ", _VERSION, *counts))
    for key, value in container.metadata.items():
        file.write(_packed_string(key) + _packed_value(value))
    size = 0
    for name, tensor in container.tensors.items():
        rank, type_id = len(tensor.shape), _TYPES.index(tensor.kind)
        file.write(_packed_string(name))
        file.write(struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], type_id, size))
        size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    pad()
    start = file.tell()
    for tensor in container.tensors.values():
        for rows in tensor.chunks():
            file.write(tensor.data(rows).data)
            progress((file.tell() - start) / size)
        pad()


def _packed_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def _packed_value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _packed_string(value)
    if isinstance(value, list):
        strings = b"".join(map(_packed_string, value))
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + strings
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY, _NUMBER_IDS[value.dtype], value.size) + value.tobytes()
    return struct.pack("<I", _NUMBER_IDS[value.dtype]) + value.tobytes()
