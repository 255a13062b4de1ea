import numpy as np
import pytest

import jaxops
from tests.ops.sampling_oracle import softmax
from tests.support import FLOATS, assert_close, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")


@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_float64(implementation, dtype):
    logits, negative = normal(0, 5, 1037, dtype=dtype), normal(1, 1037) * 4 + 30
    scale = np.float32([0, 0.3, 1, 2.5, -1])
    c, u = np.log(softmax(logits)), np.log(softmax(negative))
    result = jaxops.apply_guidance(logits, negative, scale)
    assert result.dtype == np.float32
    assert_close(result, u + scale[:, None] * (c - u), 1e-6)


def test_scale_2_squares_the_odds(implementation):
    result = jaxops.apply_guidance(np.log([0.8, 0.2]), np.log([0.5, 0.5]), 2)
    np.testing.assert_allclose(softmax(result), [16 / 17, 1 / 17], rtol=1e-6)


@pytest.mark.parametrize("scale", [0, 1, 3, np.inf, np.nan])
def test_masks_never_make_nan(implementation, scale):
    low = -np.inf
    logits = np.float32(
        [[0, 0, low, low, np.nan], [0, 0, 0, 0, low], [low] * 5, [np.inf, 0, 0, 0, 0]]
    )
    negative = np.float32([[0, low, 0, low, low], [low] * 5, [0] * 5, [np.inf, 0, 0, 0, 0]])
    half, quarter = np.log([0.5, 0.25])
    expected = [[half, half, low, low, low], [quarter] * 4 + [low], [low] * 5, [0] + [low] * 4]
    assert_close(jaxops.apply_guidance(logits, negative, scale), expected)


def test_a_finite_mask_does_not_swamp_the_other_prompt(implementation):
    open_, masked = np.float32([0, 0]), np.float32([0, np.finfo(np.float32).min])
    assert_close(jaxops.apply_guidance(open_, masked, 1), np.log([0.5, 0.5]))
    assert_close(jaxops.apply_guidance(masked, open_, 0), np.log([0.5, 0.5]))


def test_vocabularies_must_agree():
    with pytest.raises(
        ValueError, match=r"apply_guidance: guidance_logits must .*V=8.* got \[2, 9\]"
    ):
        jaxops.apply_guidance(normal(0, 2, 8), normal(0, 2, 9), 2)
