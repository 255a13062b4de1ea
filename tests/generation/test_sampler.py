"""The CPU's kernel for all of a draw, against the same draw made of the sampling ops."""

import functools

import jax
import numpy as np

import jaxops
from jaxops._engine.sampler import CONTROLS, Draws, Sampler
from tests.support import compiled, kernels_in, needs_cpu_kernels

ROWS, VOCABULARY, SPAN, HISTORY = 400, 37, 3, 12


def inputs(width):
    rng = np.random.default_rng(0)
    controls = np.zeros(ROWS, CONTROLS)
    choices = {
        "temperature": [0, 0.7, 2],
        "top_k": [0, 0, 5],
        "typical_p": [1, 1, 0.8],
        "top_p": [1, 0.7],
        "min_p": [0, 0.1],
        "temperature_last": [0, 1],
        "repetition_penalty": [1, 1.7],
        "frequency_penalty": [0, 0.9],
        "presence_penalty": [0, -0.6],
        "penalty_window": [-1, -1, 0, 2, 7, 2**31 - 1],
        "logprobs": [-1, 0],
        "mirostat": [0, 0, 1, 2],
        "tau": [2, 5],
        "eta": [0.1, 0.5],
        "guidance_scale": [1, 1, 0.25, 2.5],
        "seed_high": [*rng.integers(2**32, size=99), 2**32 - 1],
        "seed_low": rng.integers(2**32, size=99),
        "mu": [2, 6],
        "prompt_length": [1, 4],
        "length": [4, 9, HISTORY],
        "bias": [0, 1],
        "history": [-1, 0, 1],
        "mask": [-1, -1, 0, 2],
    }
    for name, values in choices.items():
        controls[name] = rng.choice(values, ROWS)
    biases = rng.normal(size=(2, VOCABULARY)).astype(np.float32)
    biases[1, ::3] = -np.inf
    histories = rng.integers(4, size=(2, HISTORY), dtype=np.int32)
    logits = rng.normal(size=(ROWS * SPAN, width)).astype(np.float32)
    logits[:, 1] += 3  # So that drafts are often right.
    logits[::41, 5] = np.nan
    masks = rng.integers(2**32, size=(5, 2), dtype=np.uint32).view(np.int32) | 2
    tables = controls.view(np.int32).reshape(ROWS, -1), biases, histories, masks
    spans = rng.integers(SPAN + 1, size=ROWS, dtype=np.int32)
    ids = rng.choice(np.int32([1, 1, 1, 2]), ROWS * SPAN)
    return tables, logits, np.arange(ROWS, dtype=np.int32) * SPAN, spans, ids


def draw(has_kernel, tables, *others):
    return Sampler(*tables, has_kernel).draw(Draws.none(ROWS, SPAN, VOCABULARY), *others)


@needs_cpu_kernels
def test_the_kernel_draws_what_the_ops_do():
    given = inputs(VOCABULARY - 2)  # As a draft's may be.
    by_ops = jax.jit(functools.partial(draw, False))(*given)
    assert set(by_ops.counts.tolist()) == {0, 1, 2, 3} and (by_ops.tokens == -1).any()
    for isa in jaxops.info()["isas"]:
        with jaxops.options(isa=isa):
            program = compiled(functools.partial(draw, True), *given)
        assert set(kernels_in(program)) == {"draw_tokens"}
        actual, is_token = program(*given), np.asarray(by_ops.tokens) >= 0
        for name in "counts", "tokens":
            np.testing.assert_array_equal(getattr(actual, name), getattr(by_ops, name))
        for name in "mu", "logprobs", "top_tokens", "top_logprobs":
            ours, theirs = (np.asarray(getattr(x, name))[is_token] for x in (actual, by_ops))
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
