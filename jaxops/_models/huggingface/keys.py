"""The keys of `config.json` that families share, in the spellings of transformers 4 and 5."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops._files.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields
from jaxops._models.blocks import MLP, Attention, Experts, RMSNorm, Rope, Router
from jaxops._models.decoder import Config, Step, in_layers
from jaxops._models.huggingface import rope

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_OLD_LAYER_TYPES = {"attention": FULL, "mamba": RECURRENT}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class JsonKeys(Fields):
    """Each method reads the usual keys. Its keywords replace what those would give."""

    @property
    def layer_count(self) -> int:
        return self.count("num_hidden_layers", most=MAX_LAYERS)

    def changed(self, **values: Any) -> "JsonKeys":
        return JsonKeys(self.values | values, self.origin)

    def norm(self, name: str, key: str = "rms_norm_eps", default: float = 1e-6) -> RMSNorm:
        return RMSNorm(name, self.positive(key, default))

    @property
    def head_dim(self) -> int:
        usual = self.count("hidden_size") // self.count("num_attention_heads")
        return self.count("head_dim", usual, most=MAX_HEAD_DIM)

    def rope(self, *, may_be_partial: bool = False) -> Rope:
        return rope.read(self, self.head_dim, may_be_partial=may_be_partial)

    def attention(self, **traits: Any) -> Attention:
        heads, head_dim = self.count("num_attention_heads"), self.head_dim
        usual: dict[str, Any] = {"norm": self.norm("attn_norm"), "scale": head_dim**-0.5}
        if "rope" not in traits:
            usual["rope"] = self.rope()
        kv_heads = self.count("num_key_value_heads", heads)
        return Attention(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **usual | traits)

    def mlp(self, size: int | None = None, **traits: Any) -> MLP:
        usual = MLP(self.norm("ffn_norm"), size or self.count("intermediate_size"))
        return dataclasses.replace(usual, **traits)

    def router(self, **traits: Any) -> Router:
        key = "num_experts" if self.get("num_local_experts") is None else "num_local_experts"
        return Router(self.count(key), self.count("num_experts_per_tok"), **traits)

    def experts(self, key: str, kind: type[Experts] = Experts, **traits: Any) -> Experts:
        """`key` is that of an expert's size."""
        router = traits.pop("router", None) or self.router()
        norm = traits.pop("norm", None) or self.norm("ffn_norm")
        return kind(norm, self.count(key), router=router, **traits)

    def step_limits(self, key: str) -> tuple[float, float] | None:
        """Those of a recurrence's time step, unless a softplus is within them already."""
        limits = self.items(key, float, int, default=[0.0, math.inf])
        if len(limits) != 2 or not max(limits[0], 0) <= limits[1]:
            self.refuse(key, "a lower and an upper limit")
        low, high = (float(min(max(limit, 0), _FLOAT32_MAX)) for limit in limits)
        return None if (low, high) == (0, _FLOAT32_MAX) else (low, high)

    def layer_types(self, default: Sequence[str], *others: str) -> list[str]:
        """The file's own list of layers, each of which has full attention or is of `others`."""
        key = "layer_types" if self.get("layers_block_type") is None else "layers_block_type"
        listed = self.get(key, list(default))
        if not isinstance(listed, list) or len(listed) != len(default):
            self.refuse(key, f"a list of {len(default)} names")
        kinds = [_OLD_LAYER_TYPES.get(str(kind), str(kind)) for kind in listed]
        if unknown := [kind for kind in kinds if kind not in (FULL, *others)]:
            raise ValueError(
                f"{self.origin}: {key} has the type {unknown[0]!r:.80}, which is not supported here"
            )
        return kinds

    def periodic(self, period: int, other: str) -> list[str]:
        """Unless the layers are listed, the last of each `period` has full attention."""
        usual = [other if (index + 1) % period else FULL for index in range(self.layer_count)]
        return self.layer_types(usual, other)

    def attentions(self, first_sliding: int | None = None, **traits: Any) -> list[Attention]:
        """One for each layer. Unless they are listed, those from `first_sliding` have a window."""
        full, count = self.attention(**traits), self.layer_count
        if first_sliding is None or self.get("sliding_window") is None:
            return [full for _ in self.layer_types([FULL] * count)]
        sliding = dataclasses.replace(full, window=self.count("sliding_window"))
        usual = [FULL if index < first_sliding else SLIDING for index in range(count)]
        return [full if kind == FULL else sliding for kind in self.layer_types(usual, SLIDING)]

    def config(self, *steps: Step, **traits: Any) -> Config:
        usual: dict[str, Any] = {
            "model_type": self.text("model_type"),
            "vocab_size": self.count("vocab_size"),
            "hidden_size": self.count("hidden_size"),
            "tied": self.flag("tie_word_embeddings"),
            "norm": traits.get("norm") or self.norm("output_norm"),
            "context_size": traits.get("context_size") or self.count("max_position_embeddings"),
        }
        return Config(layers=in_layers(*steps), **usual | traits)
