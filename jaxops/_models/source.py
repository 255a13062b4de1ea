"""A model as any reader hands it over, and the tensors that its config calls for.

Tensors have GGUF's names and shapes. The rows of queries and keys are in Hugging Face's order.
"""

import dataclasses
from collections.abc import Iterator

from jaxops._files.tensors import Tensor
from jaxops._models.config import AttentionConfig, Config, MambaConfig
from jaxops._text.tokenizer import Tokenizer

Shape = tuple[int, ...]
_Shapes = Iterator[tuple[str, Shape]]


@dataclasses.dataclass(frozen=True)
class Source:
    """`tensors` is exactly what `shapes(config)` lists."""

    config: Config
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer | None


def split_name(name: str) -> tuple[int | None, str]:
    """The layer of a tensor, if it is in one, and the rest of its name."""
    if not name.startswith("blk."):
        return None, name
    _, layer, leaf = name.split(".", 2)
    return int(layer), leaf


def mlp_suffix(config: Config) -> str:
    """Beside experts, the MLP that every token goes through is "the shared expert"."""
    return "_shexp" if config.experts else ""


def shapes(config: Config) -> _Shapes:
    width = config.hidden_size
    yield "token_embd.weight", (config.vocab_size, width)
    for index in range(len(config.mixers)):
        yield from ((f"blk.{index}.{name}", shape) for name, shape in _layer(config, index))
    yield "output_norm.weight", (width,)
    if not config.tied:
        yield "output.weight", (config.vocab_size, width)


def _layer(config: Config, index: int) -> _Shapes:
    width, mixer = config.hidden_size, config.mixers[index]
    yield "attn_norm.weight", (width,)
    if isinstance(mixer, AttentionConfig):
        yield from _attention(mixer, width)
    else:
        yield from _mamba(mixer, width)
    if config.mlp_size:
        yield "ffn_norm.weight", (width,)
        yield from _mlp(mlp_suffix(config), (config.mlp_size, width), config.mlp_bias)
    if experts := config.experts:
        yield "ffn_gate_inp.weight", (experts.count, width)
        yield from _mlp("_exps", (experts.count, experts.size, width), bias=False)


def _linear(name: str, shape: Shape, bias: bool) -> _Shapes:
    yield f"{name}.weight", shape
    if bias:
        yield f"{name}.bias", shape[:-1]


def _mlp(suffix: str, shape: Shape, bias: bool) -> _Shapes:
    yield from _linear(f"ffn_gate{suffix}", shape, bias)
    yield from _linear(f"ffn_up{suffix}", shape, bias)
    yield from _linear(f"ffn_down{suffix}", (*shape[:-2], shape[-1], shape[-2]), bias)


def _attention(config: AttentionConfig, width: int) -> _Shapes:
    for part, rows in zip("qkv", config.widths, strict=True):
        yield from _linear(f"attn_{part}", (rows, width), config.input_bias)
    yield from _linear("attn_output", (width, config.widths[0]), config.output_bias)
    if config.head_norms:
        yield from ((f"attn_{part}_norm.weight", (config.head_dim,)) for part in "qk")


def _mamba(config: MambaConfig, width: int) -> _Shapes:
    inner, channels, heads = config.inner_size, config.conv_channels, config.heads
    yield from _linear("ssm_in", (inner + channels + heads, width), config.bias)
    yield from _linear("ssm_conv1d", (channels, config.conv_width), config.conv_bias)
    yield "ssm_dt.bias", (heads,)
    yield "ssm_a", (heads, 1)  # The rate of decay itself, which is negative.
    yield "ssm_d", (heads, 1)
    yield "ssm_norm.weight", (config.groups, inner // config.groups)
    yield from _linear("ssm_out", (width, inner), config.bias)
