"""Finds the tensors in a folder's safetensors files."""

import functools
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from jaxops._core.signature import Shape
from jaxops._files import fp4, tensors
from jaxops._files.fields import MAX_LISTING_BYTES, check_listing
from jaxops._files.huggingface import layout
from jaxops._files.tensors import Tensor

_E4M3_NAN = 0x7F  # The bytes above it are negative.
_E8M0_NAN = 0xFF


class _Entry(NamedTuple):
    dtype: str
    shape: Shape
    read: Callable[[int, np.ndarray], None]


class Checkpoint:
    """A model's tensors, or those of one `file`. Their shapes follow from `settings`."""

    def __init__(self, folder: Path, file: str = "", settings: str = "config.json") -> None:
        self._folder, self._settings = folder, settings
        files = [folder / file] if file else layout.weights(folder)
        self._entries = {name: x for path in files for name, x in _entries(path).items()}
        self.unused = set(self._entries)  # The names that nobody has asked for.

    def has(self, name: str) -> bool:
        return any(name + ending in self._entries for ending in ("", "_packed", "_blocks"))

    def tensor(self, name: str, shape: Shape, *, is_transposed: bool = False) -> Tensor:
        """In floats, or a matrix in NVFP4 or MXFP4. Only a stack of floats `is_transposed`."""
        if len(shape) > 1 and f"{name}_blocks" in self._entries:
            return self._mxfp4(f"{name}_blocks", f"{name}_scales", shape)
        if is_transposed:
            return tensors.transposed(self.floats(name, (shape[0], shape[2], shape[1])))
        if len(shape) > 1 and f"{name}_packed" in self._entries:
            # compressed-tensors stores a divisor, and ModelOpt a multiplier.
            scale = self._global_scale(f"{name}_global_scale", shape, power=-1)
            return self._nvfp4(f"{name}_packed", f"{name}_scale", scale, shape)
        if len(shape) > 1 and f"{name}_scale_2" in self._entries:
            scale = self._global_scale(f"{name}_scale_2", shape, power=1)
            return self._nvfp4(name, f"{name}_scale", scale, shape)
        return self.floats(name, shape)

    def floats(self, name: str, shape: Shape) -> Tensor:
        entry = self._entry(name, shape, ["F32", "BF16", "F16"])
        return Tensor(shape, entry.dtype.lower(), entry.read)

    def _entry(self, name: str, shape: Shape, dtypes: Collection[str]) -> _Entry:
        if name not in self._entries:
            raise ValueError(f"the tensor {name} is missing from {self._folder}")
        entry = self._entries[name]
        self.unused.discard(name)
        if entry.dtype not in dtypes:
            raise ValueError(f"the tensor {name} is {entry.dtype}, not {' or '.join(dtypes)}")
        # A convolution has an axis of 1 between its channels and its taps.
        if entry.shape != shape and not (
            len(shape) == 2 and entry.shape == (shape[0], 1, shape[1])
        ):
            raise ValueError(
                f"the tensor {name} is {list(entry.shape)!s:.80}, "
                f"but {self._settings} implies {list(shape)}"
            )
        return entry

    def _global_scale(self, name: str, matrix_shape: Shape, power: int) -> Tensor:
        found = self._entries[name].shape if name in self._entries else ()
        shape = found if found in ((1,), matrix_shape[:-2]) else ()
        stored = self.floats(name, shape)
        values = Tensor(shape or (1,), stored.kind, stored.read).values().astype(np.float32)
        with np.errstate(divide="ignore", over="ignore"):
            scale = values**power
        if not (np.isfinite(scale) & (scale >= 0)).all():
            raise ValueError(f"the tensor {name} holds {values.min():g}, which is no global scale")
        return tensors.computed(scale.shape, lambda: scale)

    def _nvfp4(self, codes_name: str, scales_name: str, scale: Tensor, shape: Shape) -> Tensor:
        *leading, width = shape
        if width % 16:
            raise ValueError(f"the tensor {codes_name} cannot be NVFP4: its rows are {width} long")
        stored_codes = self._entry(codes_name, (*leading, width // 2), ["U8"])
        stored_scales = self._entry(scales_name, (*leading, width // 16), ["F8_E4M3"])

        def read(first: int, out: np.ndarray) -> None:
            codes, scales = (np.empty((len(out), width // n), np.uint8) for n in (2, 16))
            stored_codes.read(first, codes)
            stored_scales.read(first, scales)
            if scales.max() >= _E4M3_NAN:
                raise ValueError(f"the tensor {scales_name} holds a scale that is NaN or negative")
            out[:] = fp4.ggml_blocks(codes, scales)

        return Tensor(shape, "nvfp4", read, scale)

    def _mxfp4(self, codes_name: str, scales_name: str, shape: Shape) -> Tensor:
        *leading, width = shape
        blocks, rest = divmod(width, 32)
        if rest:
            raise ValueError(f"the tensor {codes_name} cannot be MXFP4: its rows are {width} long")
        stored_codes = self._entry(codes_name, (*leading, blocks, 16), ["U8"])
        stored_scales = self._entry(scales_name, (*leading, blocks), ["U8"])

        def read(first: int, out: np.ndarray) -> None:
            codes, scales = (np.empty((len(out), n * blocks), np.uint8) for n in (16, 1))
            stored_codes.read(first, codes)
            stored_scales.read(first, scales)
            if scales.max() == _E8M0_NAN:
                raise ValueError(f"the tensor {scales_name} holds a scale that is NaN")
            out[:] = fp4.ggml_blocks(codes, scales, run=32, runs_in_block=1)

        return Tensor(shape, "mxfp4", read)


def _entries(path: Path) -> dict[str, _Entry]:
    """The library checks the file but gives no offsets, and its reads copy each tensor twice."""
    damaged = f"{path} is damaged, or is not a safetensors file"
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > MAX_LISTING_BYTES:
            raise ValueError(f"{damaged}: its header is over {MAX_LISTING_BYTES >> 20} MiB")
        text = file.read(size).decode(errors="replace")
        check_listing(path, text)
        try:
            with safetensors.safe_open(path, "numpy") as checked:
                names = checked.keys()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{damaged}: {str(error)!r:.200}") from None
        header = json.loads(text)

    def entry(dtype: str, shape: list[int], data_offsets: list[int], **_: object) -> _Entry:
        read = functools.partial(tensors.read_rows, path, 8 + size + data_offsets[0])
        return _Entry(dtype, tuple(shape), read)

    return {name: entry(**header[name]) for name in names}
