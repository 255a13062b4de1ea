"""Builds a model from the tensors of a checkpoint, by their Hugging Face names."""

import jax
import numpy as np

from jaxops._models.config import AttentionConfig, Config, ExpertsConfig, MambaConfig
from jaxops._models.huggingface.checkpoint import Checkpoint
from jaxops._models.layers import MLP, Experts, Norm, Projection
from jaxops._models.mixers import Attention, Mamba
from jaxops._models.model import Layer, Model
from jaxops._models.storage import Loader, StoredTensor
from jaxops._models.tokenizer import Tokenizer


class Builder:
    def __init__(self, config: Config, checkpoint: Checkpoint, loader: Loader) -> None:
        self._config = config
        self._width = config.hidden_size
        self._tensor = checkpoint.tensor
        self._loader = loader

    def model(self, tokenizer: Tokenizer | None) -> Model:
        config, loader = self._config, self._loader
        if config.model_type == "mamba2":
            table_names = ["backbone.embeddings.weight", "backbone.embedding.weight"]
            layer, norm = self._mamba2_layer, "backbone.norm_f"
        else:
            table_names = ["model.embed_tokens.weight"]
            layer, norm = self._layer, "model.norm"
        shape = (config.vocab_size, self._width)
        table = self._tensor(*table_names, shape=shape)
        head = None if config.tied else self._tensor("lm_head.weight", shape=shape)
        return Model(
            embedding=loader.head(table) if config.tied else loader.matrix([table]),
            layers=tuple(layer(index) for index in range(len(config.mixers))),
            norm=self._norm(norm, self._width),
            head=None if head is None else loader.head(head),
            config=config,
            tokenizer=tokenizer,
        )

    def _layer(self, index: int) -> Layer:
        at, config = f"model.layers.{index}", self._config
        return Layer(
            mixer_norm=self._norm(f"{at}.input_layernorm", self._width),
            mixer=self._mixer(index, attention=f"{at}.self_attn", mamba=f"{at}.mamba"),
            mlp_norm=self._norm(f"{at}.post_attention_layernorm", self._width),
            mlp=self._mlp(at),
            experts=config.experts and self._experts(f"{at}.block_sparse_moe", config.experts),
            residual_multiplier=config.residual_multiplier,
        )

    def _mamba2_layer(self, index: int) -> Layer:
        at = f"backbone.layers.{index}"
        return Layer(
            mixer_norm=self._norm(f"{at}.norm", self._width),
            mixer=self._mixer(index, attention=f"{at}.mixer", mamba=f"{at}.mixer"),
            mlp_norm=None,
            mlp=None,
            experts=None,
            residual_multiplier=self._config.residual_multiplier,
        )

    def _mixer(self, index: int, attention: str, mamba: str) -> Attention | Mamba:
        config = self._config.mixers[index]
        if isinstance(config, AttentionConfig):
            return self._attention(attention, config)
        return self._mamba(mamba, config)

    def _attention(self, at: str, config: AttentionConfig) -> Attention:
        qkv = dict(zip(("q_proj", "k_proj", "v_proj"), config.widths, strict=True))
        output = {"o_proj": self._width}
        return Attention(
            qkv=self._projection(at, qkv, self._width, config.input_bias),
            output=self._projection(at, output, qkv["q_proj"], config.output_bias),
            query_norm=self._norm(f"{at}.q_norm", config.head_dim) if config.head_norms else None,
            key_norm=self._norm(f"{at}.k_norm", config.head_dim) if config.head_norms else None,
            config=config,
        )

    def _mamba(self, at: str, config: MambaConfig) -> Mamba:
        def values(name: str, *shape: int) -> np.ndarray:
            return self._loader.float32(self._tensor(f"{at}.{name}", shape=shape))

        inner, channels, heads = config.inner_size, config.conv_channels, config.heads
        small = {
            "conv_weight": values("conv1d.weight", channels, 1, config.conv_width)[:, 0],
            "conv_bias": values("conv1d.bias", channels) if config.conv_bias else None,
            "dt_bias": values("dt_bias", heads),
            "A": -np.exp(values("A_log", heads)),
            "D": values("D", heads),
        }
        inputs = {"in_proj": inner + channels + heads}
        return Mamba(
            input=self._projection(at, inputs, self._width, config.bias),
            norm=self._norm(f"{at}.norm", inner),
            output=self._projection(at, {"out_proj": self._width}, inner, config.bias),
            config=config,
            **jax.device_put(small),
        )

    def _mlp(self, layer: str) -> MLP:
        size, bias = self._config.mlp_size, self._config.mlp_bias
        if self._config.model_type == "granitemoehybrid":
            at, gate_up, down = f"{layer}.shared_mlp", {"input_linear": 2 * size}, "output_linear"
        else:
            at, gate_up, down = f"{layer}.mlp", {"gate_proj": size, "up_proj": size}, "down_proj"
        return MLP(
            self._projection(at, gate_up, self._width, bias),
            self._projection(at, {down: self._width}, size, bias),
        )

    def _experts(self, at: str, config: ExpertsConfig) -> Experts:
        def tensor(old: str, new: str, *shape: int) -> StoredTensor:
            return self._tensor(f"{at}.{old}", f"{at}.{new}", shape=(config.count, *shape))

        width, size = self._width, config.size
        router = tensor("router.layer.weight", "router.weight", width)
        gate_up = tensor("input_linear.weight", "experts.gate_up_proj", 2 * size, width)
        down = tensor("output_linear.weight", "experts.down_proj", width, size)
        mlps = MLP(*(Projection((self._loader.matrix([x]),), None) for x in (gate_up, down)))
        return Experts(self._loader.dense([router]), mlps, config.active)

    def _norm(self, at: str, size: int) -> Norm:
        weight = self._loader.dense([self._tensor(f"{at}.weight", shape=(size,))])
        return Norm(weight, self._config.norm_eps)

    def _projection(self, at: str, outputs: dict[str, int], inputs: int, bias: bool) -> Projection:
        """Joins the maps that `outputs` names, each with its number of rows."""

        def tensors(suffix: str, *columns: int) -> list[StoredTensor]:
            return [
                self._tensor(f"{at}.{name}.{suffix}", shape=(rows, *columns))
                for name, rows in outputs.items()
            ]

        return self._loader.projection(tensors("weight", inputs), tensors("bias") if bias else [])
