"""Mamba-2 layers alone."""

import numpy as np

from jaxops._files import tensors
from jaxops._models.blocks import Mamba, RMSNorm
from jaxops._models.blocks.state import UNLIMITED
from jaxops._models.families import Config, Description, Family, GgufKeys, JsonDescription, JsonKeys

_SIZES = "num_heads head_dim state_size"


def names(module: str) -> dict[str, str]:
    """Those of a Mamba block, which every family that has one spells alike."""
    leaves = {"in": "in_proj.*", "out": "out_proj.*", "conv1d": "conv1d.*", "norm": "norm.*"}
    leaves |= {"dt": "dt_bias", "a": "A_log", "d": "D"}
    return {f"ssm_{name}": f"{module}.{leaf}" for name, leaf in leaves.items()}


def block(keys: JsonKeys, norm: RMSNorm, sizes: str) -> Mamba:
    """`sizes` are the keys for the heads, a head's size and the state's, which families rename."""
    heads, head_dim, state_size = sizes.split()
    return Mamba(
        norm,
        heads=keys.count(heads, 128),
        head_dim=keys.count(head_dim, 64),
        state_size=keys.count(state_size, 128),
        groups=keys.count("n_groups", 8),
        conv_width=keys.count("conv_kernel", 4),
        dt_limit=keys.step_limits("time_step_limit"),
        conv_bias=keys.flag("use_conv_bias", True),
        bias=keys.flag("use_bias"),
    )


def describe(file: JsonDescription, sizes: str) -> None:
    """The keys that `block` reads."""
    file.rename(rms_norm_eps="layer_norm_epsilon")
    if x := file.mamba:
        file.keys |= dict(zip(sizes.split(), (x.heads, x.head_dim, x.state_size), strict=True))
        file.keys |= {"n_groups": x.groups, "conv_kernel": x.conv_width}
        file.keys |= {"use_conv_bias": x.conv_bias, "use_bias": x.bias}


class Mamba2(Family):
    model_types = ["mamba2"]
    architectures = ["mamba2"]
    class_name = "Mamba2ForCausalLM"
    defaults = {"eos_token_id": 2}
    layers = "backbone.layers"
    names = {
        "token_embd": "backbone.embeddings.* backbone.embedding.*",
        "attn_norm": "norm.*",
        **names("mixer"),
        "output_norm": "backbone.norm_f.*",
        "output": "lm_head.*",
    }
    not_linear = (*Family.not_linear, "ssm_out.weight")

    def from_json(self, keys: JsonKeys) -> Config:
        norm, last = (
            keys.norm(x, "layer_norm_epsilon", 1e-5) for x in ("attn_norm", "output_norm")
        )
        each = block(keys, norm, _SIZES)
        # It has no positions, and its state does not grow.
        return keys.config([each] * keys.layer_count, norm=last, context_size=UNLIMITED)

    def from_gguf(self, keys: GgufKeys) -> Config:
        return keys.config([keys.mamba()] * keys.layer_count)

    def to_gguf(self, file: Description) -> None:
        # Some releases of llama.cpp look for the number of heads under this key.
        file.keys["attention.head_count"] = file.keys["ssm.time_step_rank"]
        shape = file.tensors["blk.0.ssm_conv1d.weight"].shape[:1]
        zeros = tensors.computed(shape, lambda: np.zeros(shape))
        for index in range(len(file.config.layers)):  # It needs a bias.
            file.tensors.setdefault(f"blk.{index}.ssm_conv1d.bias", zeros)

    def to_json(self, file: JsonDescription) -> None:
        describe(file, _SIZES)
        file.keys["expand"] = file.mamba.inner_size // file.config.hidden_size
        del file.keys["max_position_embeddings"]
