"""A model in GGUF's terms: the keys that families share, for its own family to complete."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from jaxops._files.gguf.container import Value
from jaxops._files.tensors import Tensor
from jaxops._models.blocks import MLP, Attention, Block, Experts, Mamba
from jaxops._models.decoder import Config
from jaxops._models.differences import differences
from jaxops._models.gguf import rope
from jaxops._models.gguf.keys import WINDOW

_MAX_CONTEXT = 1 << 20


class Description:
    """`keys` are named without their `architecture`. Where layers differ, they are the first's.

    Attributes:
        attention: One with RoPE and no window, if there is such.
    """

    def __init__(self, config: Config, tensors: dict[str, Tensor], architecture: str) -> None:
        self.config, self.tensors, self.architecture = config, tensors, architecture
        attentions = filter(None, config.each(Attention))
        self.attention = min(attentions, key=lambda x: (not x.rope, bool(x.window)), default=None)
        self.mamba, self.mlp = config.first(Mamba), config.first(MLP)
        self.experts = config.first(Experts)
        self.keys: dict[str, Any] = {
            "vocab_size": config.vocab_size,
            "context_length": min(config.context_size, _MAX_CONTEXT),
            "embedding_length": config.hidden_size,
            "block_count": len(config.layers),
            "feed_forward_length": self.mlp.size if self.mlp else 0,
            "attention.head_count": 0,
            "attention.layer_norm_rms_epsilon": config.norm.eps,
        }
        if config.logits_softcap:
            self.keys["final_logit_softcapping"] = config.logits_softcap
        if self.experts:
            self._describe_experts(self.experts)
        if self.attention:
            self._describe_attention(self.attention)
        if self.mamba:
            self._describe_mamba(self.mamba)

    def each(self, kind: type[Block], value: Callable[[Any], int]) -> np.ndarray:
        """A number for each layer, which is 0 without such a block."""
        return np.array([value(x) if x else 0 for x in self.config.each(kind)], np.int32)

    def list_kv_heads(self) -> None:
        self.keys["attention.head_count_kv"] = self.each(Attention, lambda block: block.kv_heads)

    def list_windows(self) -> None:
        windows = self.each(Attention, lambda block: block.window or 0)
        if windows.any():
            self.keys[WINDOW], self.keys[f"{WINDOW}_pattern"] = int(windows.max()), windows > 0

    def give_period_of_windows(self) -> None:
        """Which every release of llama.cpp reads, as it does not a list."""
        self.list_windows()
        slides = self.keys.get(f"{WINDOW}_pattern", [False])
        self.keys[f"{WINDOW}_pattern"] = [*slides, False].index(False) + 1

    def keep_within_windows(self) -> None:
        """For an architecture to which llama.cpp applies none."""
        self.list_windows()
        if (window := self.keys.get(WINDOW, math.inf)) < self.keys["context_length"]:
            self.keys["context_length"] = window
            warnings.warn(
                f"llama.cpp applies no sliding window here, so the context size becomes {window}",
                stacklevel=1,
            )

    def check_reading(self, read: Config) -> None:
        """Refuses a model that GGUF has no words for, and that would come back as another."""
        for difference in differences("", self.config, read):
            self.refuse(difference)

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
        if block.rope:
            keys, tensors = rope.describe(block.rope)
            self.keys |= {f"rope.{key}": value for key, value in keys.items()}
            self.tensors |= tensors

    def _describe_experts(self, block: Experts) -> None:
        self.keys |= {
            "expert_count": block.router.count,
            "expert_used_count": block.router.active,
            "expert_feed_forward_length": block.size,
            "expert_shared_feed_forward_length": block.shared_size,
        }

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
