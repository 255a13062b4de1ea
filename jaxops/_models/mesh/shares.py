"""Cuts a model's tensors into equal shares, which are read without the rest.

A share has some of the heads, MLP columns, experts and vocabulary. The maps into those are cut by
rows, and the maps out of them by columns, so a device's output is one term of a sum.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxops._files import tensors
from jaxops._files.conversion import converted
from jaxops._files.tensors import FLOATS, Tensor
from jaxops._models.config import AttentionConfig, MambaConfig
from jaxops._models.source import Source, split_name

_BY_COLUMNS = ("attn_output", "ssm_out", "ffn_down", "ffn_down_shexp")
_BY_ROWS = ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp")
_BY_HEADS = ("ssm_dt", "ssm_a", "ssm_d")


def check(source: Source, count: int) -> None:
    if obstacle := next(_obstacles(source, count), None):
        sizes = range(1, source.config.hidden_size + 1)
        usable = [size for size in sizes if not next(_obstacles(source, size), None)]
        raise ValueError(
            f"the mesh's 'model' axis of {count} does not divide {obstacle}; "
            f"its size can be {', '.join(map(str, usable))}"
        )


def _obstacles(source: Source, count: int) -> Iterator[str]:
    config = source.config
    sizes = [(config.mlp_size, "MLP columns")]
    if config.experts:
        sizes.append((config.experts.count, "experts"))
    for mixer in dict.fromkeys(config.mixers):
        if isinstance(mixer, AttentionConfig):
            sizes.append((mixer.kv_heads, "KV heads"))
        else:
            sizes.append((mixer.heads, "Mamba heads"))
            if count % mixer.groups:  # Or else several devices share each group.
                sizes.append((mixer.groups, "Mamba groups"))
    yield from (f"the {size} {what}" for size, what in sizes if size % count)
    for name, tensor in source.tensors.items():
        block = tensors.block_size(tensor.kind)
        if count > 1 and _is_cut_by_columns(name) and tensor.width % (count * block):
            yield f"the {tensor.width} columns of {name} into {tensor.kind} blocks of {block}"


def _is_cut_by_columns(name: str) -> bool:
    return split_name(name)[1].removesuffix(".weight") in _BY_COLUMNS


@dataclasses.dataclass(frozen=True)
class PartOfGroup(MambaConfig):
    """Some heads of a group that lies on several `devices`.

    Each computes a run of the group's B and C. Were those weights copied, a copy would get only
    its own device's part of their gradient.
    """

    devices: int = 1

    @property
    def conv_channels(self) -> int:
        return self.inner_size + 2 * -(-self.state_size // self.devices)


@dataclasses.dataclass(frozen=True)
class Share:
    """Number `index` of `count`."""

    index: int
    count: int

    def of(self, source: Source) -> Source:
        """Only the mixers' configs change: nothing else in a layer reads its sizes from one."""
        if self.count == 1:
            return source
        config, cut = source.config, {}
        for name, tensor in source.tensors.items():
            layer, _ = split_name(name)
            cut[name] = self._tensor(name, tensor, None if layer is None else config.mixers[layer])
        mixers = tuple(map(self._mixer, config.mixers))
        return Source(dataclasses.replace(config, mixers=mixers), cut, source.tokenizer)

    def _mixer(self, config: AttentionConfig | MambaConfig) -> AttentionConfig | MambaConfig:
        heads = config.heads // self.count
        if isinstance(config, AttentionConfig):
            return dataclasses.replace(config, heads=heads, kv_heads=config.kv_heads // self.count)
        if config.groups >= self.count:
            return dataclasses.replace(config, heads=heads, groups=config.groups // self.count)
        own: dict[str, Any] = {"heads": heads, "groups": 1, "devices": self.count // config.groups}
        return PartOfGroup(**vars(config) | own)

    def _tensor(
        self, name: str, tensor: Tensor, mixer: AttentionConfig | MambaConfig | None
    ) -> Tensor:
        role = split_name(name)[1].partition(".")[0]
        if tensor.kind not in FLOATS and (len(tensor.shape) == 1 or role == "ssm_norm"):
            tensor = converted(name, tensor, "f32")
        if _is_cut_by_columns(name):
            return self._columns(tensor)
        if role.endswith("_exps"):
            return self._experts(tensor)
        if role in ("token_embd", "output", *_BY_ROWS, *_BY_HEADS):
            return tensors.take(tensor, self._run(tensor.shape[0]))
        if isinstance(mixer, MambaConfig) and role in ("ssm_in", "ssm_conv1d", "ssm_norm"):
            return self._mamba(role, tensor, mixer)
        return tensor

    def _run(self, total: int) -> np.ndarray:
        """A vocabulary or a state may not divide, and is then padded with its last entry."""
        size = -(-total // self.count)
        return np.minimum(self.index * size + np.arange(size), total - 1)

    def _state_channels(self, config: MambaConfig) -> np.ndarray:
        """Its own among those of B, or of C."""
        if config.groups >= self.count:
            return self._run(config.groups * config.state_size)
        devices = self.count // config.groups
        group, place = divmod(self.index, devices)
        return group * config.state_size + Share(place, devices)._run(config.state_size)

    def _mamba(self, role: str, tensor: Tensor, config: MambaConfig) -> Tensor:
        inner, size = config.inner_size, config.state_size
        x = self._run(inner)
        if role == "ssm_norm":
            return tensors.computed(x.shape, lambda: tensor.values().ravel()[x])
        B = inner + self._state_channels(config)
        channels = np.concatenate([x, B, B + config.groups * size])
        if role == "ssm_conv1d":
            return tensors.take(tensor, channels)
        dt = inner + config.conv_channels + self._run(config.heads)
        return tensors.take(tensor, np.concatenate([x, inner + channels, dt]))

    def _columns(self, tensor: Tensor) -> Tensor:
        def read(first: int, out: np.ndarray) -> None:
            out[:] = np.split(tensor.data(range(first, first + len(out))), self.count, 1)[
                self.index
            ]

        shape = tensor.shape[0], tensor.width // self.count
        return dataclasses.replace(tensor, shape=shape, read=read)

    def _experts(self, tensor: Tensor) -> Tensor:
        experts, scale = self._run(tensor.shape[0]), tensor.scale
        if scale and math.prod(scale.shape) > 1:
            scale = tensors.take(scale, experts)

        def read(first: int, out: np.ndarray) -> None:
            tensor.read(int(experts[0]) * tensor.shape[1] + first, out)

        return Tensor((len(experts), *tensor.shape[1:]), tensor.kind, read, scale)
