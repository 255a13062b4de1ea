"""Weights in every format, for the tests of the ops that read them."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._quant import interleaving
from jaxops._quant.formats import FORMATS
from tests.support import f64, normal

QUANTIZED = list(FORMATS)
DENSE = ["float32", "bfloat16", "float16"]
# Where a block's float16 fields are, which random bytes would make huge or NaN.
_HALVES = {"q2_k": [80, 82], "q3_k": [108], "q6_k": [208], "mxfp4": [], "nvfp4": []}
_HALVES |= {name: [0, 2] for name in ("q4_1", "q5_1", "q4_k", "q5_k")}


def random_blocks(format, *shape, seed=0):
    """Random bytes, so every code and small scale occurs, with moderate float scales."""
    layout, rng = FORMATS[format], np.random.default_rng(seed)
    count = np.prod(shape) // layout.block_size
    blocks = rng.integers(0, 256, (count, layout.block_bytes), np.uint8)
    for at in _HALVES.get(format, [0]):
        blocks[:, at : at + 2] = (rng.normal(0, 0.01, (count, 1))).astype(np.float16).view(np.uint8)
    if format == "mxfp4":
        blocks[:, 0] = rng.integers(120, 125, count)
    scale = 1 if format == "nvfp4" else None
    return jaxops.QuantizedArray.from_ggml(blocks, format, shape, global_scale=scale)


@functools.cache
def weight_and_values(kind, *shape):
    """A weight, and its values in float64. test_quantize.py checks that decoding against ggml's."""
    if kind in DENSE:
        weight = normal(1, *shape, dtype=jnp.dtype(kind))
        return weight, f64(weight)
    weight = random_blocks(kind, *shape)
    return weight, f64(jaxops.dequantize(weight, implementation="xla"))


def interleaved(weight):
    """As `repack` leaves it on a CPU, whatever the platform and the options are."""
    data = interleaving.interleave_in_place(np.array(weight._data))
    return dataclasses.replace(weight, _data=jnp.asarray(data), _interleaved=True)


def on_int8_grid(seed, *shape):
    """Activations that rounding to int8 blocks, or to a 16-bit float, leaves as they are."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-127, 128, shape)
    x[..., ::32] = 127 * rng.choice([-1, 1], x[..., ::32].shape)
    steps = np.repeat(2.0 ** rng.integers(-9, -5, x[..., ::32].shape), 32, axis=-1)
    return (x * steps[..., : shape[-1]]).astype(np.float32)
