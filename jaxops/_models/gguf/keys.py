"""The keys of a GGUF file that families share, and what its tensors' names add to them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxops._files.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields
from jaxops._files.gguf import token_ids
from jaxops._files.tensors import Tensor
from jaxops._models.blocks import MLP, Attention, Block, Experts, Mamba, RMSNorm, Rope, Router
from jaxops._models.decoder import Config, Step, in_layers
from jaxops._models.gguf import rope

WINDOW = "attention.sliding_window"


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
        return self.fields.scale(self.key(key), default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.fields.flag(self.key(key), default)

    def has(self, *tensors: str, layer: int | None = None) -> bool:
        """What only a layer's tensors show, such as a bias, is by default taken to hold for all."""
        if layer is None:
            return not self._leaves.isdisjoint(tensors)
        return any(f"blk.{layer}.{name}" in self._tensors for name in tensors)

    @property
    def layer_count(self) -> int:
        """Without the layers at the end that only draft tokens."""
        count = self.count("block_count", most=MAX_LAYERS)
        return count - self.count("nextn_predict_layers", 0, least=0, most=count - 1)

    def each(self, key: str, default: int | None = None, *, least: int = 0) -> list[int]:
        """A number or a flag for each layer, of which the file may give one for all."""
        count = self.count("block_count", most=MAX_LAYERS)
        listed = self.fields.get(self.key(key), default)
        values = listed if isinstance(listed, list) else [listed] * count
        if len(values) != count or any(not isinstance(n, int) or n < least for n in values):
            self.fields.refuse(self.key(key), f"at least {least}, or a list of {count} of those")
        return values[: self.layer_count]

    @property
    def head_dim(self) -> int:
        usual = self.count("embedding_length") // self.count("attention.head_count")
        return self.count("attention.key_length", usual, most=MAX_HEAD_DIM)

    def norm(self, name: str) -> RMSNorm:
        other = self.fields.get(self.key("attention.layer_norm_epsilon"))  # Some files' only one.
        eps = self.fields.positive(self.key("attention.layer_norm_rms_epsilon"), other)
        return RMSNorm(name, eps)

    def rope(self, *, may_be_partial: bool = False, truncate: bool = True) -> Rope:
        channels = self.count("rope.dimension_count", self.head_dim, most=MAX_HEAD_DIM)
        if channels != self.head_dim and not may_be_partial:
            self.fields.refuse(self.key("rope.dimension_count"), str(self.head_dim))
        return rope.read(self.fields, self.key("rope"), channels, self._tensors, truncate=truncate)

    def attentions(
        self, other: Block | None = None, windows: Sequence[int | None] = (), **traits: Any
    ) -> list[Any]:
        """One for each layer. Where a layer has no KV heads, it has the `other` block."""
        heads = self.count("attention.head_count", least=0)
        counts = self.each("attention.head_count_kv", heads, least=int(other is None))
        each = {n: self._attention(n, traits) for n in dict.fromkeys(counts) if n}
        pairs = zip(counts, windows or self._unused_windows(), strict=True)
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
        if "rope" not in traits:
            usual["rope"] = self.rope()
        return Attention(kv_heads=kv_heads, **usual | traits)

    def windows(self, period: int = 0) -> list[int | None]:
        """Unless the file says otherwise, all layers slide but the last of each `period`."""
        window, key = self.count(WINDOW, 0, least=0) or None, f"{WINDOW}_pattern"
        if isinstance(self.fields.get(self.key(key)), list):
            return [window if slides else None for slides in self.each(key)]
        period = self.count(key, period, least=0)
        layers = range(1, self.layer_count + 1)
        return [None if period and layer % period == 0 else window for layer in layers]

    def _unused_windows(self) -> list[int | None]:
        if 0 < self.count(WINDOW, 0, least=0) < self.count("context_length"):
            # llama.cpp gives these architectures no window, so the file could mean either.
            self.fields.refuse(self.key(WINDOW), "at least the context length")
        return self.windows()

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

    def mlp(self, layer: int = 0, **traits: Any) -> MLP:
        size = self.height(f"blk.{layer}.ffn_up.weight") // (1 + traits.get("is_stacked", False))
        usual = MLP(self.norm("ffn_norm"), size, self.has("ffn_up.bias"))
        return dataclasses.replace(usual, **traits)

    def router(self, **traits: Any) -> Router:
        return Router(self.count("expert_count"), self.count("expert_used_count"), **traits)

    def experts(self, kind: type[Experts] = Experts, layer: int = 0, **traits: Any) -> Experts:
        usual: dict[str, Any] = {
            "norm": self.norm("ffn_norm"),
            "size": self._matrix(f"blk.{layer}.ffn_down_exps.weight").width,
            "router": traits.get("router") or self.router(),
        }
        if self.has("ffn_up_shexp.weight"):
            usual["shared_size"] = self.height(f"blk.{layer}.ffn_up_shexp.weight")
        return kind(**usual | traits)

    def mlp_or_experts(self) -> MLP:
        return self.experts() if self.count("expert_count", 0, least=0) else self.mlp()

    def config(self, *steps: Step, **traits: Any) -> Config:
        usual: dict[str, Any] = {
            "model_type": self._model_type,
            "vocab_size": self.height("token_embd.weight"),
            "hidden_size": self.count("embedding_length"),
            "context_size": self.count("context_length"),
            "tied": "output.weight" not in self._tensors,
            "norm": self.norm("output_norm"),
            "end_tokens": token_ids.ends(self.fields),
            "suppressed_tokens": token_ids.suppressed(self.fields),
        }
        return Config(layers=in_layers(*steps), **usual | traits)

    def height(self, matrix: str) -> int:
        return self._matrix(matrix).rows

    def _matrix(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ValueError(f"the tensor {name} is missing from {self.fields.origin}")
        return self._tensors[name]
