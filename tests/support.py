"""Seeded data, comparisons with float64, and readings of compiled programs."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._core import native
from tests.compiling import USUAL_GENERATOR

FLOATS = [jnp.float32, jnp.bfloat16, jnp.float16]

# Where CUDA is emulated, the backend is still "cpu".
needs_cpu_kernels = pytest.mark.skipif(
    jax.default_backend() != "cpu" or native.DRAW_TOKENS not in native.backend("cpu").helpers,
    reason="a promise of the CPU's kernels",
)


def normal(seed, *shape, dtype=jnp.float32):
    """A NumPy array, since making it with JAX would compile a program for each shape."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def f64(x):
    return np.asarray(x).astype(np.float64)


def assert_close(actual, expected, tolerance=1e-5):
    """Allows `tolerance` of the largest value, and one rounding to the dtype of `actual`."""
    expected = f64(expected)
    assert actual.shape == expected.shape
    largest = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    rounding = float(jnp.finfo(actual.dtype).eps)
    np.testing.assert_allclose(f64(actual), expected, rtol=rounding, atol=tolerance * largest)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def without_payloads(x):
    """Versions of XLA differ on whether a bfloat16 NaN keeps its payload."""
    x = np.asarray(x)
    if x.dtype != jnp.bfloat16:
        return x
    bits = x.view(np.uint16)
    return np.where(bits & 0x7FFF > 0x7F80, bits & 0x8000 | 0x7FC0, bits).view(x.dtype)


def kernels_in(compiled):
    """The jaxops kernels that a compiled program calls, once per call."""
    return re.findall(r'custom_call_target="jaxops_(\w+)"', compiled.as_text())


def compiled(function, *arguments, **jit_options):
    return jax.jit(function, **jit_options).lower(*arguments).compile(USUAL_GENERATOR)


@contextlib.contextmanager
def strictly():
    """JAX's strict modes, and its search for leaked tracers."""
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.check_tracer_leaks(),
    ):
        yield
