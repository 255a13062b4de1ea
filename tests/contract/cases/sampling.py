import numpy as np

import jaxops
from tests.contract.case import BATCH, Case
from tests.support import normal

VOCABULARY = 70
FILTERS = {"top_k": 40, "typical_p": 0.95, "min_p": 0.01}
ANY_VOCABULARY = {VOCABULARY: "v"}


def keys(seed):
    return np.random.default_rng(seed).integers(0, 2**32, (BATCH, 2), np.uint32)


def logits(seed, *places):
    return normal(seed, BATCH, *places, VOCABULARY)


def tokens(seed, count):
    return np.random.default_rng(seed).integers(-1, VOCABULARY, (BATCH, count), np.int32)


def temperatures():
    return np.float32([0.7, 0, 1, 1.5])


def top_p(seed):
    return (np.float32(0.9 - 0.1 * seed),)


CASES = [
    Case(
        "filter_logits",
        lambda z, t, p: jaxops.filter_logits(z, temperature=t, top_p=p, **FILTERS),
        rows=lambda seed: (logits(seed), temperatures()),
        shared=top_p,
        symbolic=ANY_VOCABULARY,
    ),
    Case(
        "sample",
        lambda key, z, t, p: jaxops.sample(key, z, temperature=t, top_p=p, **FILTERS),
        rows=lambda seed: (keys(seed), logits(seed), temperatures()),
        shared=top_p,
        symbolic=ANY_VOCABULARY,
        differentiable=False,
    ),
    Case(
        "apply_guidance",
        jaxops.apply_guidance,
        rows=lambda seed: (logits(seed), logits(seed + 1)),
        shared=lambda seed: (np.float32(1.5 + seed),),
        symbolic=ANY_VOCABULARY,
    ),
    Case(
        "apply_penalties",
        lambda z, history, r: jaxops.apply_penalties(z, history, repetition=r, frequency=0.2),
        rows=lambda seed: (logits(seed), tokens(seed, 30)),
        shared=lambda seed: (np.float32(1.2 + seed),),
        symbolic=ANY_VOCABULARY | {30: "n"},
    ),
    Case(
        "mirostat",
        jaxops.mirostat,
        rows=lambda seed: (keys(seed), logits(seed), np.float32([2, 5, 6, 10])),
        symbolic=ANY_VOCABULARY,
        differentiable=False,
    ),
    Case(
        "speculative_verify",
        jaxops.speculative_verify,
        rows=lambda seed: (keys(seed), tokens(seed, 3), logits(seed, 3), logits(seed + 1, 4)),
        symbolic=ANY_VOCABULARY | {3: "k", 4: "k + 1"},
        differentiable=False,
    ),
]
