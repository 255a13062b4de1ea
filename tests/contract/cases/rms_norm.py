import jaxops
from tests.contract.case import BATCH, Case
from tests.support import normal

CASES = [
    Case(
        "rms_norm",
        lambda x, gate, weight: jaxops.rms_norm(x, weight, gate=gate, groups=2),
        rows=lambda seed: (normal(seed, BATCH, 3, 40), normal(seed + 1, BATCH, 3, 40)),
        shared=lambda seed: (normal(seed, 40),),
        symbolic={3: "t"},
    )
]
