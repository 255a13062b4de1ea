"""The convolutions and the state-space model."""

from typing import Any

from jax import Array

from jaxops._core.dispatch import Kernel
from jaxops._ops import conv, ssm

_MAX_STATE_SIZE = 256  # A warp holds a row of the state in registers.


def _misfit(B: Array, **_: Any) -> str | None:
    if B.shape[-1] > _MAX_STATE_SIZE:
        return f"the state size must be at most {_MAX_STATE_SIZE} on a GPU, got {B.shape[-1]}"
    return None


CUDA = {
    conv._prefill: Kernel(),
    conv._update: Kernel(),
    ssm._prefill: Kernel(misfit=_misfit),
    ssm._update: Kernel(misfit=_misfit),
}
