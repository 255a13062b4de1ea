import numpy as np

import jaxops
from tests.contract.case import BATCH, Case
from tests.support import normal

CASES = [
    Case(
        "rope",
        jaxops.rope,
        rows=lambda seed: (
            normal(seed, BATCH, 3, 2, 24),
            np.random.default_rng(seed).integers(0, 50, (BATCH, 3), np.int32),
        ),
        shared=lambda seed: (normal(seed, 10),),
        split=(2, None, None),
        symbolic={3: "t"},
    ),
    Case(
        "rope_qkv",
        lambda x, positions, frequencies, norm: jaxops.rope_qkv(
            x, positions, frequencies, 1, key_norm=norm
        ),
        rows=lambda seed: (normal(seed, BATCH, 4, 8), np.arange(seed, seed + BATCH, dtype="i4")),
        shared=lambda seed: (normal(seed, 4), normal(seed + 1, 8)),
    ),
]
