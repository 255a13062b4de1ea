"""Declares what the GPU kernels can do, and where they are the default.

The thresholds are measurements, which `python -m bench.gpu` repeats.
"""

from jaxops._core.dispatch import Kernel
from jaxops._gpu import attention, mamba, selection, weights

for _module in attention, mamba, selection, weights:
    for _op, _kernel in _module.CUDA.items():
        # None has run on hardware yet, so none is a default.
        _op.kernels["cuda"] = Kernel(_kernel.misfit, preferred=None, scratch=_kernel.scratch)

for _op, _kernel in selection.ROCM.items():
    _op.kernels["rocm"] = _kernel
