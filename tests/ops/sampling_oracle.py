"""The sampler in float64, by sorting, and a test of frequencies."""

import numpy as np

from tests.support import f64


def softmax(logits):
    weights = np.exp(f64(logits) - np.max(f64(logits), axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _shortest_prefix(z, costs, share):
    order = np.argsort(costs, kind="stable")
    p = softmax(z)[order]
    return order[: max(np.count_nonzero(np.cumsum(p) - p < share), 1)]


def filtered(
    logits, temperature=1.0, top_k=0, typical_p=1.0, top_p=1.0, min_p=0.0, temperature_last=False
):
    if temperature <= 0:
        temperature, top_k = 1.0, 1
    z = f64(logits) / (1 if temperature_last else temperature)

    def keep(tokens):
        z[~np.isin(np.arange(z.size), tokens)] = -np.inf

    if top_k > 0:
        keep(np.argsort(-z, kind="stable")[:top_k])
    if typical_p < 1:
        p = softmax(z)
        surprise = -np.log(p, where=p > 0, out=np.full_like(p, -np.inf))
        entropy = np.sum(p[p > 0] * surprise[p > 0])
        keep(_shortest_prefix(z, np.abs(surprise - entropy), typical_p))
    if top_p < 1:
        keep(_shortest_prefix(z, -z, top_p))
    keep(np.flatnonzero(softmax(z) >= min(min_p, 1) * softmax(z).max()))
    return z / temperature if temperature_last else z


def assert_distributed_as(tokens, probabilities):
    """A chi-square test that a correct sampler fails about once in 30,000 seeds."""
    counts = np.bincount(np.ravel(tokens), minlength=len(probabilities))
    expected = probabilities * counts.sum()
    assert not counts[expected == 0].any()
    rare = expected < 5
    counts = np.append(counts[~rare], counts[rare].sum())
    expected = np.append(expected[~rare], expected[rare].sum())
    counts, expected = counts[expected > 0], expected[expected > 0]
    spread = 2 / (9 * max(len(counts) - 1, 1))
    # Wilson and Hilferty's approximation, at four standard deviations.
    limit = (len(counts) - 1) * (1 - spread + 4 * np.sqrt(spread)) ** 3
    assert np.sum((counts - expected) ** 2 / expected) <= limit + 1e-9
