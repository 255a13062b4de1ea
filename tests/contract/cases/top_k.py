import numpy as np

import jaxops
from tests.contract.case import BATCH, Case
from tests.support import normal

CASES = [
    Case(
        "top_k",
        lambda x, lengths: jaxops.top_k(x, 5, lengths=lengths),
        rows=lambda seed: (normal(seed, BATCH, 300), np.int32([300, 3, 0, 70 + seed])),
        symbolic={300: "n + 4"},
    )
]
