"""The ops of LLM inference for JAX, at the speed of hand-written kernels."""

import gc
import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds the source folder first; the binaries are in the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxops import _process

if _process.is_command():  # Its Ctrl-C must work during the imports below, which are slow.
    _process.take_over()
    gc.disable()  # What they make stays, and searching it for garbage is a fifth of their time.

from jaxops._core.export import export_checks, load_kernels
from jaxops._core.info import info
from jaxops._core.options import options
from jaxops._core.records import VERSION as __version__
from jaxops._ops.attention import attention
from jaxops._ops.conv import causal_conv1d, causal_conv1d_update
from jaxops._ops.delta_rule import gated_delta_rule
from jaxops._ops.embed import embed
from jaxops._ops.expert_linear import expert_linear
from jaxops._ops.flax_attention import flax_attention
from jaxops._ops.fused_linear import fused_linear
from jaxops._ops.guidance import apply_guidance
from jaxops._ops.kv_cache import KVCache
from jaxops._ops.linear import linear
from jaxops._ops.mirostat import mirostat
from jaxops._ops.nvfp4 import dequantize_nvfp4, quantize_nvfp4
from jaxops._ops.paged_attention import paged_attention
from jaxops._ops.paged_kv_cache import PagedKVCache
from jaxops._ops.penalties import apply_penalties
from jaxops._ops.quantize import dequantize, quantize
from jaxops._ops.rms_norm import rms_norm
from jaxops._ops.rope import rope, rope_qkv
from jaxops._ops.sampling import filter_logits, sample
from jaxops._ops.speculative import speculative_verify
from jaxops._ops.ssm import mamba_chunk_scan, selective_state_update
from jaxops._ops.top_k import top_k
from jaxops._quant import flax_state as _flax_state
from jaxops._quant.array import QuantizedArray
from jaxops._tuning import tune

if TYPE_CHECKING:
    from jaxops._engine.api import generate as generate
    from jaxops._engine.api import score as score
    from jaxops._engine.api import stream as stream
    from jaxops._engine.engine import Engine as Engine
    from jaxops._engine.reply import Completion as Completion
    from jaxops._models import LoRA as LoRA
    from jaxops._models import Model as Model
    from jaxops._models import load as load
    from jaxops._models.saving import save as save

_flax_state.register()
if _process.is_command():
    gc.freeze()
    gc.enable()

__all__ = [
    "KVCache",
    "PagedKVCache",
    "QuantizedArray",
    "__version__",
    "apply_guidance",
    "apply_penalties",
    "attention",
    "causal_conv1d",
    "causal_conv1d_update",
    "dequantize",
    "dequantize_nvfp4",
    "embed",
    "expert_linear",
    "export_checks",
    "filter_logits",
    "flax_attention",
    "fused_linear",
    "gated_delta_rule",
    "info",
    "linear",
    "load_kernels",
    "mamba_chunk_scan",
    "mirostat",
    "options",
    "paged_attention",
    "quantize",
    "quantize_nvfp4",
    "rms_norm",
    "rope",
    "rope_qkv",
    "sample",
    "selective_state_update",
    "speculative_verify",
    "top_k",
    "tune",
]

# These need the `models` extra, so they are imported on first use.
_RUNNER = {
    "load": "_models",
    "Model": "_models",
    "LoRA": "_models",
    "save": "_models.saving",
    "generate": "_engine.api",
    "stream": "_engine.api",
    "score": "_engine.api",
    "Engine": "_engine.engine",
    "Completion": "_engine.reply",
}


def __getattr__(name: str) -> Any:
    if name not in _RUNNER:
        raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"jaxops.{_RUNNER[name]}"), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"jaxops.{name} needs {error.name}: install jaxops with its `models` extra",
            name=error.name,
        ) from error


def __dir__() -> list[str]:
    return sorted([*__all__, *_RUNNER])
