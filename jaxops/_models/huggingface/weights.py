"""Finds each tensor of a model under its Hugging Face name."""

import dataclasses

import numpy as np

from jaxops._files import tensors
from jaxops._files.huggingface.checkpoint import Checkpoint
from jaxops._files.tensors import Tensor
from jaxops._models import source
from jaxops._models.config import Config
from jaxops._models.source import Shape

# The spellings of each name, old and new. A star stands for "weight" or "bias".
_MAMBA = {
    "ssm_in": "in_proj.*",
    "ssm_out": "out_proj.*",
    "ssm_conv1d": "conv1d.*",
    "ssm_norm": "norm.*",
    "ssm_dt": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
}
_MAMBA2 = {
    "token_embd": ["backbone.embeddings.*", "backbone.embedding.*"],
    "output_norm": ["backbone.norm_f.*"],
    "output": ["lm_head.*"],
    "attn_norm": ["norm.*"],
    **{name: [f"mixer.{leaf}"] for name, leaf in _MAMBA.items()},
}
_LLAMA = {
    "token_embd": ["model.embed_tokens.*"],
    "output_norm": ["model.norm.*"],
    "output": ["lm_head.*"],
    "attn_norm": ["input_layernorm.*"],
    "ffn_norm": ["post_attention_layernorm.*"],
    "attn_output": ["self_attn.o_proj.*"],
    **{f"attn_{part}": [f"self_attn.{part}_proj.*"] for part in "qkv"},
    **{f"attn_{part}_norm": [f"self_attn.{part}_norm.*"] for part in "qk"},
    **{f"ffn_{part}": [f"mlp.{part}_proj.*"] for part in ("gate", "up", "down")},
}
_MOE = "block_sparse_moe"
_HYBRID = {
    **_LLAMA,
    **{name: [f"mamba.{leaf}"] for name, leaf in _MAMBA.items()},
    "ffn_gate": ["shared_mlp.input_linear.*"],
    "ffn_up": ["shared_mlp.input_linear.*"],
    "ffn_down": ["shared_mlp.output_linear.*"],
    "ffn_gate_inp": [f"{_MOE}.router.layer.*", f"{_MOE}.router.*"],
    "ffn_gate_exps": [f"{_MOE}.input_linear.*", f"{_MOE}.experts.gate_up_proj"],
    "ffn_up_exps": [f"{_MOE}.input_linear.*", f"{_MOE}.experts.gate_up_proj"],
    "ffn_down_exps": [f"{_MOE}.output_linear.*", f"{_MOE}.experts.down_proj"],
}


def find(config: Config, checkpoint: Checkpoint) -> dict[str, Tensor]:
    shapes = source.shapes(config)
    return {name: _tensor(config.model_type, checkpoint, name, shape) for name, shape in shapes}


def has_own_head(config: Config, checkpoint: Checkpoint) -> bool:
    """Whether a head is stored that is not the table. Then transformers too ignores the tie."""
    if not checkpoint.has_matrix("lm_head.weight"):
        return False
    table, head = (
        _tensor(config.model_type, checkpoint, name, (config.vocab_size, config.hidden_size))
        for name in ("token_embd.weight", "output.weight")
    )
    return any(not np.array_equal(table.data(rows), head.data(rows)) for rows in head.chunks())


def _tensor(family: str, checkpoint: Checkpoint, name: str, shape: Shape) -> Tensor:
    layer, leaf = source.split_name(name)
    stem, _, suffix = leaf.replace("_shexp", "").partition(".")
    table = {"mamba2": _MAMBA2, "granitemoehybrid": _HYBRID}.get(family, _LLAMA)
    at = "" if layer is None else f"{'backbone' if table is _MAMBA2 else 'model'}.layers.{layer}."
    spellings = [at + spelling.replace("*", suffix) for spelling in table[stem]]

    def reshaped(*stored_shape: int) -> Tensor:
        return dataclasses.replace(checkpoint.floats(spellings[0], stored_shape), shape=shape)

    if stem.endswith("_exps"):
        each = f"{at}{_MOE}.experts.{{}}.{stem.split('_')[1]}_proj.weight"
        if checkpoint.has_matrix(each.format(0)):
            return _separate_experts(checkpoint, each, shape)
    match stem:
        case "ffn_gate" | "ffn_up" | "ffn_gate_exps" | "ffn_up_exps" if table is _HYBRID:
            *experts, rows, width = shape  # One tensor holds both, the gate first.
            both = checkpoint.matrix(spellings, (*experts, 2 * rows, width))
            return tensors.take(both, np.arange(rows) + (rows if "up" in stem else 0))
        case "ssm_conv1d" if suffix == "weight":
            return reshaped(shape[0], 1, shape[1])
        case "ssm_norm" | "ssm_d":
            return reshaped(shape[0] * shape[1])
        case "ssm_a":
            logarithms = reshaped(shape[0])
            return tensors.computed(shape, lambda: -np.exp(logarithms.values().astype(np.float32)))
    return checkpoint.matrix(spellings, shape) if len(shape) > 1 else reshaped(*shape)


def _separate_experts(checkpoint: Checkpoint, pattern: str, shape: Shape) -> Tensor:
    """Quantisers store a matrix for each expert, since each has its own global scale."""
    experts = [checkpoint.matrix([pattern.format(i)], shape[1:]) for i in range(shape[0])]
    if len({expert.kind for expert in experts}) > 1:
        raise ValueError(f"the tensors {pattern.format('*')} must all be of one type")
    return tensors.stack(experts)
