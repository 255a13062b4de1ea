"""Changes the type of a tensor while it is read, so that it is never in memory unpacked."""

import functools

import numpy as np
from jax import Array

import jaxops
from jaxops._core.compiling import compiled
from jaxops._files import fp4, tensors
from jaxops._files.tensors import FLOATS, Tensor
from jaxops._quant import floats


def converted(name: str, tensor: Tensor, kind: str) -> Tensor:
    if kind == tensor.kind:
        return tensor
    if kind == "nvfp4":
        return _to_nvfp4(name, tensor)

    def read(first: int, out: np.ndarray) -> None:
        values = decoded(tensor, range(first, first + len(out)))
        _check_range(name, values, kind)
        if kind == "f32":  # NumPy is slow to round, but widens quickly and with nothing to compile.
            encoded = values.astype(np.float32)
        else:
            encoded = compiled(_encode, values, kind=kind)(values)
        out[:] = np.asarray(encoded).view(np.uint8)

    return Tensor(tensor.shape, kind, read)


def _encode(values: Array, kind: str) -> Array:
    if kind in FLOATS:
        return values.astype(FLOATS[kind])
    return jaxops.quantize(values, kind).to_ggml()


def decoded(tensor: Tensor, rows: range) -> np.ndarray:
    """The values of some rows: as they are if floats, and else as float32."""
    data = tensor.data(rows)
    if tensor.kind in FLOATS:
        return data.view(FLOATS[tensor.kind])
    padded = tensor.width + -tensor.width % tensors.block_size(tensor.kind)
    unscaled = 1 if tensor.kind == "nvfp4" else None
    packed = jaxops.QuantizedArray.from_ggml(
        data, tensor.kind, (len(rows), padded), global_scale=unscaled
    )
    values = np.asarray(jaxops.dequantize(packed))[:, : tensor.width]
    return values * tensor.row_scales(rows)[:, None]


def _check_range(name: str, values: np.ndarray, kind: str) -> float:
    """Returns the largest magnitude. Blocks would hide one that their scales cannot hold."""
    # As integers, magnitudes keep their order, NaN comes last, and NumPy is quick.
    bits = values.view(f"i{values.itemsize}")
    largest = float((bits & np.iinfo(bits.dtype).max).max().view(values.dtype))
    if not largest <= float(np.finfo(np.float32 if kind in ("f32", "bf16") else np.float16).max):
        raise ValueError(f"the tensor {name} holds {largest:g}, so it cannot become {kind.upper()}")
    return largest


def _to_nvfp4(name: str, tensor: Tensor) -> Tensor:
    @functools.cache
    def global_scale() -> np.ndarray:
        largest = max(_check_range(name, decoded(tensor, x), "nvfp4") for x in tensor.chunks())
        scale = np.float32(largest / (floats.E2M1_MAX * floats.E4M3_MAX))
        return np.asarray(scale if scale >= np.finfo(np.float32).tiny else 1, np.float32)

    def read(first: int, out: np.ndarray) -> None:
        values = decoded(tensor, range(first, first + len(out)))
        codes, scales = jaxops.quantize_nvfp4(values, global_scale=global_scale())
        out[:] = fp4.ggml_blocks(np.asarray(codes), np.asarray(scales).view(np.uint8))

    return Tensor(tensor.shape, "nvfp4", read, tensors.computed((1,), global_scale))
