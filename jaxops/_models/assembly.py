"""Reads the tensors of a source onto the device, as the layers of a model."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jaxops._files import tensors
from jaxops._files.conversion import converted
from jaxops._files.tensors import FLOATS, Tensor
from jaxops._models.config import AttentionConfig, ExpertsConfig, MambaConfig
from jaxops._models.layers import MLP, Experts, Norm, Projection, Weight
from jaxops._models.memory import Arena
from jaxops._models.mixers import Attention, Mamba
from jaxops._models.model import Layer, Model
from jaxops._models.source import Source, mlp_suffix
from jaxops._quant.array import repacked_in_place


class Assembler:
    """`progress` is told what fraction of the weights has been read."""

    def __init__(self, source: Source, progress: Callable[[float], object]) -> None:
        self._config, self._tensors, self._tokenizer = (
            source.config,
            source.tensors,
            source.tokenizer,
        )
        self._progress = progress
        self._bytes_read, self._bytes = 0, sum(x.nbytes for x in source.tensors.values())
        self._arena = Arena()

    def model(self) -> Model:
        config = self._config
        model = Model(
            embedding=self._stacked([self._tensors["token_embd.weight"]]),
            layers=tuple(self._layer(f"blk.{i}", mixer) for i, mixer in enumerate(config.mixers)),
            norm=self._norm("output_norm"),
            head=None if config.tied else self._stacked([self._tensors["output.weight"]]),
            config=config,
            tokenizer=self._tokenizer,
        )
        self._progress(1.0)
        return model

    def _layer(self, at: str, mixer: AttentionConfig | MambaConfig) -> Layer:
        config = self._config
        return Layer(
            mixer_norm=self._norm(f"{at}.attn_norm"),
            mixer=self._mamba(at, mixer)
            if isinstance(mixer, MambaConfig)
            else self._attention(at, mixer),
            mlp_norm=self._norm(f"{at}.ffn_norm") if config.mlp_size else None,
            mlp=self._mlp(at, mlp_suffix(config)) if config.mlp_size else None,
            experts=self._experts(at, config.experts) if config.experts else None,
            residual_multiplier=config.residual_multiplier,
        )

    def _attention(self, at: str, config: AttentionConfig) -> Attention:
        return Attention(
            qkv=self._projection(f"{at}.attn_q", f"{at}.attn_k", f"{at}.attn_v"),
            output=self._projection(f"{at}.attn_output"),
            query_norm=self._norm(f"{at}.attn_q_norm") if config.head_norms else None,
            key_norm=self._norm(f"{at}.attn_k_norm") if config.head_norms else None,
            config=config,
        )

    def _mamba(self, at: str, config: MambaConfig) -> Mamba:
        def float32(name: str, *shape: int) -> Array:
            return _on_device(self._small(f"{at}.{name}").astype(np.float32).reshape(*shape, -1))

        return Mamba(
            input=self._projection(f"{at}.ssm_in"),
            conv_weight=float32("ssm_conv1d.weight", config.conv_channels),
            conv_bias=float32("ssm_conv1d.bias") if config.conv_bias else None,
            dt_bias=float32("ssm_dt.bias"),
            A=float32("ssm_a"),
            D=float32("ssm_d"),
            norm=self._norm(f"{at}.ssm_norm"),
            output=self._projection(f"{at}.ssm_out"),
            config=config,
        )

    def _mlp(self, at: str, suffix: str) -> MLP:
        gate, up, down = (f"{at}.ffn_{part}{suffix}" for part in ("gate", "up", "down"))
        return MLP(self._projection(gate, up), self._projection(down))

    def _experts(self, at: str, config: ExpertsConfig) -> Experts:
        router = _on_device(self._small(f"{at}.ffn_gate_inp.weight"))
        return Experts(router, self._mlp(at, "_exps"), config.active)

    def _norm(self, at: str) -> Norm:
        return Norm(_on_device(self._small(f"{at}.weight").ravel()), self._config.norm_eps)

    def _projection(self, *maps: str) -> Projection:
        matrices = [self._tensors[f"{at}.weight"] for at in maps]
        runs = itertools.groupby(matrices, lambda tensor: tensor.kind)
        parts = tuple(self._stacked(list(run)) for _, run in runs)
        if f"{maps[0]}.bias" not in self._tensors:
            return Projection(parts, None)
        biases = [self._small(f"{at}.bias") for at in maps]
        if len({bias.dtype for bias in biases}) > 1:
            biases = [bias.astype(np.float32) for bias in biases]
        return Projection(parts, _on_device(np.concatenate(biases)))

    def _small(self, name: str) -> np.ndarray:
        tensor = self._tensors[name]
        return (tensor if tensor.kind in FLOATS else converted(name, tensor, "f32")).values()

    def _stacked(self, parts: Sequence[Tensor]) -> Weight:
        """Matrices of one type, one below the other. Each expert's are stacked by themselves."""
        data, kind = self._read(parts), parts[0].kind
        if kind in FLOATS:
            return _on_device(data.view(FLOATS[kind]))
        return jax.tree.map(_on_device, repacked_in_place(data, *_description(parts)))

    def _read(self, parts: Sequence[Tensor]) -> np.ndarray:
        experts, heights = parts[0].shape[:-2], [part.shape[-2] for part in parts]
        data = self._arena.empty((math.prod(experts), sum(heights), parts[0].row_bytes), np.uint8)
        for part, matrices in zip(parts, np.split(data, np.cumsum(heights[:-1]), 1), strict=True):
            for index, matrix in enumerate(matrices):
                self._fill(matrix, part, index * len(matrix))
        return data.reshape(*experts, *data.shape[1:])

    def _fill(self, matrix: np.ndarray, tensor: Tensor, first: int) -> None:
        for rows in tensors.chunks(len(matrix), tensor.width):
            tensor.read(first + rows.start, matrix[rows.start : rows.stop])
            self._bytes_read += len(rows) * tensor.row_bytes
            self._progress(self._bytes_read / self._bytes)


def _description(parts: Sequence[Tensor]) -> tuple[Array | None, str, int]:
    """The fields of a quantised weight that follow its bytes."""
    kind, experts, scale = parts[0].kind, parts[0].shape[:-2], None
    if any(part.scale for part in parts):  # Each part keeps its own, so there is one per row.
        scales = [part.row_scales(range(part.rows)).reshape(*experts, -1) for part in parts]
        scale = _on_device(np.concatenate(scales, axis=-1))
    return scale, kind, -parts[0].width % tensors.block_size(kind)


def _on_device(values: np.ndarray) -> Array:
    # Waiting keeps host copies from piling up in front of a GPU.
    return jax.device_put(values).block_until_ready()
