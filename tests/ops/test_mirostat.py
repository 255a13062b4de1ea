import jax
import numpy as np
import pytest

import jaxops
from tests.ops.sampling_oracle import assert_distributed_as, filtered, softmax
from tests.support import normal

pytestmark = [
    pytest.mark.parametrize("version", [1, 2]),
    pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16"),
]


def probabilities(logits, mu, version):
    p = softmax(logits)
    if version == 1:
        best = np.sort(p[p > 0])[::-1][:100]
        t = np.log(np.arange(2, len(best) + 1) / np.arange(1, len(best)))
        s = t @ np.log(best[:-1] / best[1:]) / (t @ t)
        k = int(((s - 1) * 2**mu / (1 - len(p) ** (1 - s))) ** (1 / s))
    else:
        k = np.count_nonzero(p >= 2.0**-mu)
    return softmax(filtered(logits, top_k=max(k, 1)))


def test_draws_and_updates_follow_the_survivors(implementation, version):
    rows, mus = normal(0, 4, 300) * 2, np.float32([[0.1], [6], [10], [7]])
    rows[3, 40:] = -np.inf
    logits = np.broadcast_to(rows[:, None], (4, 2000, 300))
    results = jaxops.mirostat(jax.random.key(0), logits, mus, tau=3, eta=0.2, version=version)
    for row, mu, tokens, next_mu in zip(rows, mus[:, 0], *map(np.asarray, results), strict=True):
        p = probabilities(row, float(mu), version)
        assert_distributed_as(tokens, p)
        np.testing.assert_allclose(next_mu, mu - 0.2 * (-np.log2(p[tokens]) - 3), atol=1e-5)


def test_degenerate_rows_keep_mu_finite(implementation, version):
    low = -np.inf
    logits = np.float32([[low, 2, low], [low] * 3, [0, np.nan, np.inf], [1, 1, 1], [0, 5, 5]])
    tokens, mu = jaxops.mirostat(jax.random.key(0), logits, [10, 10, 10, -9, -9], version=version)
    np.testing.assert_array_equal(tokens, [1, 0, 2, 0, 1])
    np.testing.assert_allclose(mu, [10.5, 10.5, 10.5, -8.5, -8.5])


def test_other_versions_are_refused(version):
    with pytest.raises(ValueError, match=f"mirostat: version must be 1 or 2, got {-version}"):
        jaxops.mirostat(jax.random.key(0), normal(0, 8), 10, version=-version)
