"""The ops of LLM inference for JAX, at the speed of hand-written kernels."""

import importlib
import pkgutil
from typing import Any

# Python started in a checkout finds the source folder first; the binaries are in the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxops import _gpu  # noqa: F401
from jaxops._core.info import VERSION as __version__
from jaxops._core.info import info
from jaxops._core.options import options

_MODULES = {
    "_ops.rms_norm": ["rms_norm"],
    "_ops.top_k": ["top_k"],
    "_ops.sampling": ["filter_logits", "sample"],
    "_ops.guidance": ["apply_guidance"],
    "_ops.penalties": ["apply_penalties"],
    "_ops.mirostat": ["mirostat"],
    "_ops.speculative": ["speculative_verify"],
    "_ops.rope": ["rope"],
    "_ops.attention": ["attention"],
    "_ops.kv_cache": ["KVCache"],
    "_ops.linear": ["linear"],
    "_ops.expert_linear": ["expert_linear"],
    "_ops.embed": ["embed"],
    "_ops.quantize": ["quantize", "dequantize"],
    "_ops.nvfp4": ["quantize_nvfp4", "dequantize_nvfp4"],
    "_ops.conv": ["causal_conv1d", "causal_conv1d_update"],
    "_ops.ssm": ["mamba_chunk_scan", "selective_state_update"],
    "_quant.array": ["QuantizedArray"],
    "_models": ["load", "Model"],
    "_generation": ["generate", "stream", "Completion"],
}

__all__ = ["__version__", "info", "options"]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxops.{module}"), name)
    raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
