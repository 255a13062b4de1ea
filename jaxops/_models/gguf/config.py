"""Reads a model's architecture from the metadata of a GGUF file, and the names of its tensors."""

import dataclasses
import math
from collections.abc import Mapping

from jaxops._files.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields
from jaxops._files.gguf import token_ids
from jaxops._files.tensors import Tensor
from jaxops._models.config import AttentionConfig, Config, ExpertsConfig, MambaConfig
from jaxops._models.gguf import rotary

_Mixer = AttentionConfig | MambaConfig

_FAMILIES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "granite": "granite",
    "granitemoe": "granitemoehybrid",
    "granitehybrid": "granitemoehybrid",
    "mamba2": "mamba2",
}
MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# What llama.cpp reads for any architecture, with the values that do nothing.
_NOT_IMPLEMENTED = {
    "attention.causal": (True,),
    "classifier_free_guidance": (False,),
    "expert_group_count": (0, 1),
    "nextn_predict_layers": (0,),
}


def read(fields: Fields, tensors: Mapping[str, Tensor]) -> Config:
    name = fields.text("general.architecture")
    if name not in _FAMILIES:
        raise ValueError(
            f"the architecture {name!r:.80} is not supported; these are: {', '.join(_FAMILIES)}"
        )
    for key, harmless in _NOT_IMPLEMENTED.items():
        fields.expect(f"{name}.{key}", *harmless)
    if rotation := next((key for key in fields.values if key.startswith("prism.hadamard.")), None):
        raise ValueError(f"weights that are rotated, as {rotation!r:.80} says, are not supported")
    return _Reader(fields, name, tensors).config()


class _Reader:
    def __init__(self, fields: Fields, architecture: str, tensors: Mapping[str, Tensor]) -> None:
        self._fields, self._architecture, self._tensors = fields, architecture, tensors
        self._is_granite = architecture.startswith("granite")
        # What only the tensors show, such as a bias, is taken to hold for every layer.
        self._leaves = {name.split(".", 2)[-1] for name in tensors if name.startswith("blk.")}

    def config(self) -> Config:
        experts = self._experts()
        mlp = f"blk.0.ffn_up{'_shexp' if experts else ''}.weight"
        multipliers = MULTIPLIERS if self._is_granite else {}
        return Config(
            model_type=_FAMILIES[self._architecture],
            hidden_size=self._count("embedding_length"),
            context_size=self._count("context_length"),
            mixers=self._mixers(),
            vocab_size=self._height("token_embd.weight"),
            mlp_size=0 if self._architecture == "mamba2" else self._height(mlp),
            norm_eps=self._fields.positive(self._key("attention.layer_norm_rms_epsilon")),
            tied="output.weight" not in self._tensors,
            end_tokens=token_ids.ends(self._fields),
            suppressed_tokens=token_ids.suppressed(self._fields),
            mlp_bias="ffn_up.bias" in self._leaves,
            experts=experts,
            **{name: self._scale(key, 1.0) for name, key in multipliers.items()},
        )

    def _experts(self) -> ExpertsConfig | None:
        count = self._count("expert_count", 0, least=0)
        if count and not (self._is_granite and "ffn_up_shexp.weight" in self._leaves):
            raise ValueError(
                f"the architecture {self._architecture!r} with experts and no shared MLP "
                "is not supported"
            )
        if not count:
            return None
        active, size = self._count("expert_used_count"), self._count("feed_forward_length")
        return ExpertsConfig(count, active, size)

    def _mixers(self) -> tuple[_Mixer, ...]:
        layers = self._count("block_count", most=MAX_LAYERS)
        if self._architecture == "mamba2":
            return (self._mamba(),) * layers
        key = self._key("attention.head_count_kv")
        listed = self._fields.get(key, self._count("attention.head_count", least=0))
        kv_heads = listed if isinstance(listed, list) else [listed] * layers
        least = 0 if self._architecture == "granitehybrid" else 1  # 0 marks a Mamba layer.
        if len(kv_heads) != layers or any(type(n) is not int or n < least for n in kv_heads):
            self._fields.refuse(key, f"at least {least}, or a list of {layers} such integers")
        mixers = {n: self._attention(n) if n else self._mamba() for n in dict.fromkeys(kv_heads)}
        return self._windowed([mixers[n] for n in kv_heads])

    def _windowed(self, mixers: list[_Mixer]) -> tuple[_Mixer, ...]:
        window = self._count("attention.sliding_window", 0, least=0)
        if not window:
            return tuple(mixers)
        if window < self._count("context_length"):
            # llama.cpp gives these architectures no window, so the file could mean either.
            self._fields.refuse(
                self._key("attention.sliding_window"), "at least the context length"
            )
        key = self._key("attention.sliding_window_pattern")
        pattern = self._fields.items(key, bool, int, default=[True] * len(mixers))
        if len(pattern) != len(mixers):
            self._fields.refuse(key, f"a list of {len(mixers)} flags")
        return tuple(
            dataclasses.replace(mixer, window=window)
            if slides and isinstance(mixer, AttentionConfig)
            else mixer
            for mixer, slides in zip(mixers, pattern, strict=True)
        )

    def _attention(self, kv_heads: int) -> AttentionConfig:
        heads = self._count("attention.head_count")
        default = self._count("embedding_length") // heads
        head_dim = self._count("attention.key_length", default, most=MAX_HEAD_DIM)
        # Granite files use this key, whose name means something else, to switch RoPE off.
        switch = self._key("rope.scaling.finetuned")
        frequencies: tuple[float, ...] = ()
        if not self._is_granite or self._fields.flag(switch, True):
            divisors = self._tensors.get(rotary.DIVISORS)
            frequencies = rotary.frequencies(self._fields, self._key("rope"), head_dim, divisors)
        scale = self._scale("attention.scale", head_dim**-0.5)
        if not self._is_granite and not math.isclose(scale, head_dim**-0.5, rel_tol=1e-6):
            self._fields.expect(self._key("attention.scale"))  # llama.cpp would not apply it.
        return AttentionConfig(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=scale,
            frequencies=frequencies,
            head_norms=self._architecture == "qwen3",
            input_bias=not self._leaves.isdisjoint(["attn_q.bias", "attn_qkv.bias"]),
            output_bias="attn_output.bias" in self._leaves,
        )

    def _mamba(self) -> MambaConfig:
        heads, inner = self._count("ssm.time_step_rank"), self._count("ssm.inner_size")
        if inner % heads:
            self._fields.refuse(self._key("ssm.inner_size"), f"a multiple of the {heads} heads")
        return MambaConfig(
            heads=heads,
            head_dim=inner // heads,
            state_size=self._count("ssm.state_size"),
            groups=self._count("ssm.group_count"),
            conv_width=self._count("ssm.conv_kernel"),
            conv_bias="ssm_conv1d.bias" in self._leaves,
        )

    def _key(self, key: str) -> str:
        return f"{self._architecture}.{key}"

    def _count(self, key: str, default: int | None = None, **limits: int) -> int:
        return self._fields.count(self._key(key), default, **limits)

    def _scale(self, key: str, default: float) -> float:
        """0 stands for the default."""
        key = self._key(key)
        return self._fields.positive(key) if self._fields.get(key) else default

    def _height(self, matrix: str) -> int:
        if matrix not in self._tensors:
            raise ValueError(f"the tensor {matrix} is missing from {self._fields.origin}")
        return self._tensors[matrix].rows
