"""Whole models on the CUDA kernels."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import compiling
from tests.models import tiny
from tests.support import assert_close, compiled, kernels_in

ATTENTION = {"embed", "linear", "paged_kv_cache_write", "paged_attention"}
MAMBA = {"causal_conv1d", "causal_conv1d_update", "mamba_chunk_scan", "selective_state_update"}
KERNELS = {
    "llama": ATTENTION,
    "hybrid-experts": ATTENTION | MAMBA | {"expert_linear", "top_k"},
    "qwen3.5": ATTENTION | {"causal_conv1d", "causal_conv1d_update", "gated_delta_rule"},
}


def prompt_and_step(model, cache):
    first, cache = model(tiny.TOKENS[None, :-1], cache)
    last, _ = model(tiny.TOKENS[None, -1:], cache)
    return jnp.concatenate([first, last], 1)[0]


def logits_and_kernels(folder, quantize, cache_dtype):
    with jaxops.options(implementation="native"), compiling.quickly():
        model = jaxops.load(folder, quantize=quantize)
        cache = model.init_cache(1, 32, dtype=cache_dtype)
        program = compiled(prompt_and_step, model, cache)
    return np.asarray(program(model, cache)), set(kernels_in(program))


@pytest.fixture(scope="module")
def cpu():
    """A process that has the CPU's own kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("quantize", "cache_dtype", "tolerance"),
    # Each platform rounds the inputs of quantised products in its own way.
    [(None, "float32", 1e-4), ("q8_0", "float16", 0.03)],
)
def test_logits_are_the_cpus(cpu, name, quantize, cache_dtype, tolerance, tmp_path):
    arguments = tiny.write(tmp_path, name), quantize, cache_dtype
    expected, cpu_kernels = cpu.submit(logits_and_kernels, *arguments).result()
    logits, kernels = logits_and_kernels(*arguments)
    assert "fused_linear" in cpu_kernels - kernels and kernels >= KERNELS[name]
    assert_close(logits, expected, tolerance)
    if not quantize:
        assert_close(logits, tiny.logits(name), tolerance)
