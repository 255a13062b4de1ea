import collections

import numpy as np
import pytest

import jaxops
from tests.support import FLOATS, assert_close, assert_same_bits, compiled, f64, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")


@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_a_count_of_the_history(implementation, dtype):
    logits, history = (
        normal(0, 3, 50, dtype=dtype),
        np.random.default_rng(0).integers(-1, 50, (3, 80)),
    )
    repetition, frequency, presence = [1.3, 1, 0.5], [0, 0.25, -0.1], 0.7
    expected = f64(logits)
    for row, tokens, factor, step in zip(expected, history, repetition, frequency, strict=True):
        for token, count in collections.Counter(tokens[tokens >= 0]).items():
            row[token] *= 1 / factor if row[token] > 0 else factor
            row[token] -= count * step + presence
    result = jaxops.apply_penalties(
        logits, history, repetition=repetition, frequency=frequency, presence=presence
    )
    assert result.dtype == np.float32
    assert_close(result, expected, 1e-6)


@pytest.mark.parametrize("history", [[], [-1, -2, 8, 2**31 - 1, 2**32 + 1, -(2**32)]])
def test_ids_outside_the_vocabulary_are_no_token(implementation, history):
    logits = normal(0, 2, 8)
    assert_same_bits(jaxops.apply_penalties(logits, history, repetition=2, presence=1), logits)


@pytest.mark.parametrize("repetition", [1, 0, -2, np.nan])
def test_a_penalty_that_is_off_changes_nothing(implementation, repetition):
    logits = np.float32([1.5, -2, 0, -np.inf, np.inf])
    assert_same_bits(jaxops.apply_penalties(logits, np.arange(5), repetition=repetition), logits)


def test_the_kernel_does_not_copy_donated_logits():
    def function(logits, history):
        return jaxops.apply_penalties(logits, history, repetition=1.1)

    program = compiled(function, normal(0, 2, 999), np.zeros((2, 9), np.int32), donate_argnums=0)
    assert " copy(" not in program.as_text()


def test_history_must_hold_integers():
    with pytest.raises(TypeError, match="apply_penalties: history must hold integers"):
        jaxops.apply_penalties(normal(0, 8), [1.5])
