"""The ops of LLM inference for JAX, at the speed of hand-written kernels."""

import pkgutil

# Python started in a checkout finds the source folder first; the binaries are in the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxops._core.info import VERSION as __version__
from jaxops._core.info import info
from jaxops._core.options import options
from jaxops._ops.rms_norm import rms_norm

__all__ = [
    "__version__",
    "info",
    "options",
    "rms_norm",
]
