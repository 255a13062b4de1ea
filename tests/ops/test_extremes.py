"""The kernels and plain JAX give one result at the edges of float32 too."""

import itertools

import jax
import numpy as np
import pytest

import jaxops

pytestmark = pytest.mark.usefixtures("quick_compiles")

INF, NAN = np.inf, np.nan
LOGITS = np.float32([*itertools.product([-INF, -3e38, -1, 0, 2, 3e38, INF, NAN], repeat=3)])
SETTINGS = np.float32([-INF, -1, 0, 1e-30, 0.4, 1, 3, 1e30, 3e38, INF, NAN])
# Every row of logits with every setting.
ROWS, EACH = np.repeat(LOGITS, len(SETTINGS), axis=0), np.tile(SETTINGS, len(LOGITS))
KEY = np.uint32([0, 1])

CALLS = {
    **{
        f"{op.__name__}-{name}": lambda op=op, first=first, name=name: op(
            *first, ROWS, **{name: EACH}
        )
        for op, first in [(jaxops.filter_logits, ()), (jaxops.sample, (KEY,))]
        for name in ("temperature", "typical_p", "top_p", "min_p")
    },
    **{
        name: lambda name=name: jaxops.apply_penalties(ROWS, [0, 0, 2], **{name: EACH})
        for name in ("repetition", "frequency", "presence")
    },
    "one-temperature": lambda: jaxops.filter_logits(LOGITS, temperature=INF),
    "one-repetition": lambda: jaxops.apply_penalties(LOGITS, [0, 2], repetition=3e38),
    "guidance": lambda: jaxops.apply_guidance(ROWS, ROWS[:, ::-1], EACH),
    "mirostat-1": lambda: jaxops.mirostat(KEY, ROWS, EACH, version=1),
    "mirostat-2": lambda: jaxops.mirostat(KEY, ROWS, EACH - 0.1),  # At 1, equal logits would tie.
    "verify": lambda: jaxops.speculative_verify(
        KEY, np.ones((512, 1), int), LOGITS[:, None, ::-1], np.stack([LOGITS] * 2, axis=1)
    ),
    "rms_norm": lambda: jaxops.rms_norm(LOGITS, np.ones(3, "f")),
    "gate": lambda: jaxops.rms_norm(np.ones_like(LOGITS), np.ones(3, "f"), gate=LOGITS),
    "conv": lambda: jaxops.causal_conv1d(
        LOGITS[..., None], np.ones((1, 1), "f"), activation="silu"
    ),
    "bias": lambda: jaxops.attention(
        np.ones((512, 1, 1), "f"), *np.float32([[1, 2, 3]] * 2)[..., None, None], bias=LOGITS
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_result(kernel, name):
    with jaxops.options(implementation="xla"):
        expected = CALLS[name]()
    for x, y in zip(*map(jax.tree.leaves, (CALLS[name](), expected)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)
