"""The keys of a GGUF file that families share, and what its tensors' names add to them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxops._files.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields
from jaxops._files.gguf import token_ids
from jaxops._files.tensors import Tensor
from jaxops._models.blocks import MLP, Attention, Block, Experts, Mamba, RMSNorm
from jaxops._models.decoder import Config
from jaxops._models.gguf import rope


class GgufKeys:
    """Keys are named without their architecture. Keywords replace what the usual keys give."""

    def __init__(self, fields: Fields, tensors: Mapping[str, Tensor], model_type: str) -> None:
        self.fields, self._tensors, self._model_type = fields, tensors, model_type
        self.architecture = fields.text("general.architecture")
        self._leaves = {name.split(".", 2)[-1] for name in tensors if name.startswith("blk.")}

    def key(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def count(self, key: str, default: int | None = None, **limits: int) -> int:
        return self.fields.count(self.key(key), default, **limits)

    def scale(self, key: str, default: float) -> float:
        """0 stands for the default."""
        return self.fields.positive(self.key(key)) if self.fields.get(self.key(key)) else default

    def has(self, *tensors: str) -> bool:
        """What only a layer's tensors show, such as a bias, is taken to hold for every layer."""
        return not self._leaves.isdisjoint(tensors)

    @property
    def layer_count(self) -> int:
        return self.count("block_count", most=MAX_LAYERS)

    @property
    def head_dim(self) -> int:
        usual = self.count("embedding_length") // self.count("attention.head_count")
        return self.count("attention.key_length", usual, most=MAX_HEAD_DIM)

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.fields.positive(self.key("attention.layer_norm_rms_epsilon")))

    def attentions(self, other: Block | None = None, **traits: Any) -> list[Any]:
        """One for each layer. Where a layer has no KV heads, it has the `other` block."""
        key, least = self.key("attention.head_count_kv"), int(other is None)
        listed = self.fields.get(key, self.count("attention.head_count", least=0))
        counts = listed if isinstance(listed, list) else [listed] * self.layer_count
        if len(counts) != self.layer_count or any(type(n) is not int or n < least for n in counts):
            self.fields.refuse(key, f"at least {least}, or a list of {self.layer_count} of those")
        each = {n: self._attention(n, traits) for n in dict.fromkeys(counts) if n}
        pairs = zip(counts, self._windows(), strict=True)
        return [dataclasses.replace(each[n], window=window) if n else other for n, window in pairs]

    def _attention(self, kv_heads: int, traits: dict[str, Any]) -> Attention:
        usual: dict[str, Any] = {
            "norm": self.norm("attn_norm"),
            "heads": self.count("attention.head_count"),
            "head_dim": (head_dim := self.head_dim),
            "scale": self.scale("attention.scale", head_dim**-0.5),
            "input_bias": self.has("attn_q.bias", "attn_qkv.bias"),
            "output_bias": self.has("attn_output.bias"),
        }
        if "scale" not in traits and not math.isclose(usual["scale"], head_dim**-0.5, rel_tol=1e-6):
            self.fields.expect(self.key("attention.scale"))  # llama.cpp would not apply it.
        if "frequencies" not in traits:
            divisors = self._tensors.get(rope.DIVISORS)
            usual["frequencies"] = rope.frequencies(
                self.fields, self.key("rope"), head_dim, divisors
            )
        return Attention(kv_heads=kv_heads, **usual | traits)

    def _windows(self) -> list[int | None]:
        key, count = "attention.sliding_window", self.layer_count
        if not (window := self.count(key, 0, least=0)):
            return [None] * count
        if window < self.count("context_length"):
            # llama.cpp gives these architectures no window, so the file could mean either.
            self.fields.refuse(self.key(key), "at least the context length")
        pattern = self.fields.items(self.key(f"{key}_pattern"), bool, int, default=[True] * count)
        if len(pattern) != count:
            self.fields.refuse(self.key(f"{key}_pattern"), f"a list of {count} flags")
        return [window if slides else None for slides in pattern]

    def mamba(self) -> Mamba:
        heads, inner = self.count("ssm.time_step_rank"), self.count("ssm.inner_size")
        if inner % heads:
            self.fields.refuse(self.key("ssm.inner_size"), f"a multiple of the {heads} heads")
        return Mamba(
            self.norm("attn_norm"),
            heads=heads,
            head_dim=inner // heads,
            state_size=self.count("ssm.state_size"),
            groups=self.count("ssm.group_count"),
            conv_width=self.count("ssm.conv_kernel"),
            conv_bias=self.has("ssm_conv1d.bias"),
        )

    def mlp(self, **traits: Any) -> MLP:
        if self.count("expert_count", 0, least=0):
            raise ValueError(
                f"the architecture {self.architecture!r} with experts and no shared MLP "
                "is not supported"
            )
        size, bias = self._height("blk.0.ffn_up.weight"), self.has("ffn_up.bias")
        return dataclasses.replace(MLP(self.norm("ffn_norm"), size, bias), **traits)

    def experts(self) -> Experts | None:
        if not (self.count("expert_count", 0, least=0) and self.has("ffn_up_shexp.weight")):
            return None
        return Experts(
            self.norm("ffn_norm"),
            self.count("feed_forward_length"),
            count=self.count("expert_count"),
            active=self.count("expert_used_count"),
            shared_size=self._height("blk.0.ffn_up_shexp.weight"),
        )

    def config(self, firsts: Iterable[Block], *others: Block, **traits: Any) -> Config:
        """Each layer has one of the `firsts`, and then all the `others`."""
        usual: dict[str, Any] = {
            "model_type": self._model_type,
            "vocab_size": self._height("token_embd.weight"),
            "hidden_size": self.count("embedding_length"),
            "context_size": self.count("context_length"),
            "tied": "output.weight" not in self._tensors,
            "norm": self.norm("output_norm"),
            "end_tokens": token_ids.ends(self.fields),
            "suppressed_tokens": token_ids.suppressed(self.fields),
        }
        return Config(layers=tuple((first, *others) for first in firsts), **usual | traits)

    def _height(self, matrix: str) -> int:
        if matrix not in self._tensors:
            raise ValueError(f"the tensor {matrix} is missing from {self.fields.origin}")
        return self._tensors[matrix].rows
