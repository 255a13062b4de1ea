"""A model in GGUF's terms: the keys that families share, for its own family to complete."""

import warnings
from typing import Any, NoReturn

import numpy as np

from jaxops._files.gguf.container import Value
from jaxops._files.tensors import Tensor
from jaxops._models.blocks import MLP, Attention, Experts, Mamba
from jaxops._models.decoder import Config
from jaxops._models.gguf import rope

_MAX_CONTEXT = 1 << 20


class Description:
    """`keys` are named without their `architecture`."""

    def __init__(self, config: Config, tensors: dict[str, Tensor], architecture: str) -> None:
        self.config, self.tensors, self.architecture = config, tensors, architecture
        self.attention = next(filter(None, config.each(Attention)), None)
        self.mamba = next(filter(None, config.each(Mamba)), None)
        self.mlp = mlp = next(filter(None, config.each(MLP)), None)
        self.keys: dict[str, Any] = {
            "vocab_size": config.vocab_size,
            "context_length": min(config.context_size, _MAX_CONTEXT),
            "embedding_length": config.hidden_size,
            "block_count": len(config.layers),
            "feed_forward_length": mlp.size if mlp else 0,
            "attention.head_count": 0,
            "attention.layer_norm_rms_epsilon": config.norm.eps,
        }
        if isinstance(mlp, Experts):
            self.keys["expert_count"], self.keys["expert_used_count"] = mlp.count, mlp.active
            self.keys["expert_shared_feed_forward_length"] = mlp.shared_size
        if self.attention:
            self._describe_attention(self.attention)
            self._describe_windows([block and block.window for block in config.each(Attention)])
        if self.mamba:
            self._describe_mamba(self.mamba)

    def metadata(self) -> dict[str, Value]:
        if not self.architecture:
            raise ValueError(f"GGUF has no architecture for {self.config.model_type!r}")
        kinds: dict[type, Any] = {int: np.uint32, float: np.float32, bool: np.bool}
        typed = {key: kinds[type(x)](x) if type(x) in kinds else x for key, x in self.keys.items()}
        named = {f"{self.architecture}.{key}": value for key, value in typed.items()}
        return {"general.architecture": self.architecture} | named

    def refuse(self, trait: str) -> NoReturn:
        raise ValueError(f"llama.cpp cannot run a model of this family with {trait}")

    def _describe_attention(self, block: Attention) -> None:
        self.keys |= {
            "attention.head_count": block.heads,
            "attention.head_count_kv": block.kv_heads,
            "attention.key_length": block.head_dim,
            "attention.value_length": block.head_dim,
        }
        if block.frequencies:
            keys, divisors = rope.describe(block.frequencies)
            self.keys |= {f"rope.{key}": value for key, value in keys.items()}
            self.tensors |= {rope.DIVISORS: divisors} if divisors else {}

    def _describe_mamba(self, block: Mamba) -> None:
        if block.bias or block.dt_limit:
            self.refuse("biases on Mamba's projections" if block.bias else "a time_step_limit")
        self.keys |= {
            "ssm.conv_kernel": block.conv_width,
            "ssm.inner_size": block.inner_size,
            "ssm.state_size": block.state_size,
            "ssm.group_count": block.groups,
            "ssm.time_step_rank": block.heads,
        }

    def _describe_windows(self, windows: list[Any]) -> None:
        if not (window := min(filter(None, windows), default=0)):
            return
        self.keys["attention.sliding_window"] = window
        self.keys["attention.sliding_window_pattern"] = np.array(list(map(bool, windows)))
        if window < self.keys["context_length"]:
            self.keys["context_length"] = window
            warnings.warn(
                f"llama.cpp applies no sliding window here, so the context size becomes {window}",
                stacklevel=1,
            )
