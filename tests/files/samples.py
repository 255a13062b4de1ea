"""Tiny models as GGUF files, converted with the `gguf` package and none of jaxops's code."""

import collections
import dataclasses
import re

import jax
import numpy as np
import pytest

from bench.models import granite
from tests.models import scripted, tiny
from tests.support import assert_same_bits

gguf = pytest.importorskip("gguf")
TYPES = gguf.GGMLQuantizationType

# The changes that take out of each tiny model what GGUF cannot say.
FAMILIES = {
    "llama": {},
    "llama3": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "granite": {},
    "hybrid": {},
    "hybrid-experts": {},
    "hybrid-rope": {"mamba_proj_bias": False},
    "hybrid-experts-rope": {},
    "mamba2": {"time_step_limit": None},
}
# Those that this module does not convert. llama.cpp itself checks what jaxops writes of them.
LATER_FAMILIES = {
    "qwen3.5": {},
    "qwen3.5-experts": {},
    "gemma3": {"query_pre_attn_scalar": 16},
    "gemma4": {},
    "gemma4-experts": {"final_logit_softcapping": None},
    "qwen3-experts": {},
    "gpt-oss": {"swiglu_limit": 7.0, "rope_scaling": tiny.YARN},
    "lfm2": {},
    "nemotron": {},
    "nemotron-experts": {},
    "phi3": {"sliding_window": None},
    "smollm3": {},
    "mixtral": {},
}
_CHANGES = collections.defaultdict(dict, FAMILIES | LATER_FAMILIES)
_NAMES = {
    "(model.embed_tokens|backbone.embeddings)": "token_embd",
    "(model.norm|backbone.norm_f)": "output_norm",
    "lm_head": "output",
    "(model|backbone).layers": "blk",
    r"(input_layernorm|(?<=\d\.)norm)": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(\w_norm|\w)(_proj)?": r"attn_\1",
    r"mlp.(gate|up|down)_proj": r"ffn_\1",
    r"(mamba|mixer)\.": "ssm_",
    "(in|out)_proj": r"\1",
    "dt_bias": "dt.bias",
    "A_log": "a",
    "ssm_D": "ssm_d",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    r"block_sparse_moe.(\w+)_linear": r"ffn_\1_exps",
    r"shared_mlp.(\w+)_linear": r"ffn_\1_shexp",
    "ffn_output": "ffn_down",
}


def folder(path, name, **changes):
    return tiny.write(path / name, name, **_CHANGES[name] | changes)


def _numbers(value):
    if isinstance(value, tuple):
        return [number for item in value for number in _numbers(item)]
    return [value or 0] if isinstance(value, int | float | None) else []


def assert_same_model(actual, expected):
    """The same weights, and the same config as far as it bears on the logits."""
    leaves, settings = [], []
    for model in (actual, expected):
        config = dataclasses.replace(model.config, model_type="", context_size=0, end_tokens=())
        settings.append(_numbers(dataclasses.astuple(config)))
        leaves.append(jax.tree.leaves(model))
        folds = jax.tree.map(
            lambda p, w: [bool(p.fold)] * len(jax.tree.leaves(w)), config.declared, model.weights
        )
    np.testing.assert_allclose(*settings, rtol=1e-6)
    for ours, theirs, is_folded in zip(*leaves, jax.tree.leaves(folds), strict=True):
        if is_folded:  # GGUF has 1 + w or -exp(w), rounded to float32.
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=2**-22)
        else:
            assert_same_bits(ours, theirs)


def resized(path, name, weights, **changes):
    """A tiny model of another size, with the byte tokenizer."""
    tiny.write(path, name, weights=weights, vocab_size=scripted.VOCAB, **changes)
    scripted.byte_tokenizer([("t", "h"), ("th", "e")]).save(str(path / "tokenizer.json"))
    return path


def _drawn(shapes):
    """Matrices keep the size of their input, so that rounding errors do not grow."""
    return {
        key: tiny.draw(key, shape) * np.float32((16 / shape[-1]) ** 0.5 if shape[1:] else 1)
        for key, shape in shapes.items()
    }


def with_tokenizer(path, name, **changes):
    shapes = {
        key: (scripted.VOCAB, *x.shape[1:])
        if re.search("embed_|embeddings|lm_head", key)
        else x.shape
        for key, x in tiny.tensors(name).items()
    }
    if name == "mamba2":  # Older releases of llama.cpp need the state's size to divide the width.
        changes["state_size"], grown = 16, {180: 196, 112: 128}
        shapes = {key: (grown.get(rows, rows), *rest) for key, (rows, *rest) in shapes.items()}
    changes = (
        _CHANGES[name]
        | {"logits_scaling": 0.5, "vocab_size_per_layer_input": scripted.VOCAB}
        | changes
    )
    return resized(path / name, name, _drawn(shapes), **changes)


def wide(path, name, layers=2, **changes):
    """The llama or the hybrid with experts at a width of 256, where no format falls back."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": layers}
    shapes = {"model.embed_tokens.weight": (scripted.VOCAB, 256), "model.norm.weight": (256,)}
    if name == "llama":
        sizes["num_key_value_heads"] = 1
        shapes["lm_head.weight"] = (scripted.VOCAB, 256)
        layer = {
            key.split(".0.")[1]: (64 if re.search("[kv]_proj", key) else 256, 256)[-x.ndim :]
            for key, x in tiny.tensors(name).items()
            if ".0." in key
        }
        each = [layer] * layers
    else:
        kinds = ["attention" if index % 2 else "mamba" for index in range(layers)]
        sizes |= {"layer_types": kinds, "shared_intermediate_size": 256, "logits_scaling": 1.5}
        each = [granite.layer_shapes(tiny.CONFIGS[name] | sizes | changes, kind) for kind in kinds]
    for index, layer in enumerate(each):
        shapes |= {f"model.layers.{index}.{key}": shape for key, shape in layer.items()}
    return resized(path / f"wide-{name}", name, _drawn(shapes), **sizes | changes)


def architecture(name):
    family = tiny.CONFIGS[name]["model_type"]
    special = {"mistral": "llama", "granitemoehybrid": "granitehybrid"}
    return "granitemoe" if name == "hybrid-experts-rope" else special.get(family, family)


def tensors(name):
    config, result = tiny.CONFIGS[name], {}
    for key, x in tiny.tensors(name).items():
        for old, new in _NAMES.items():
            key = re.sub(old, new, key)
        if not config.get("num_local_experts"):
            key = key.replace("_shexp", "")
        if re.search(r"attn_[qk]\.", key) and not name.startswith("qwen"):
            heads = 4 if "attn_q" in key else 2
            x = x.reshape(heads, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        elif key.endswith(("ssm_a", "ssm_d")):
            x = (-np.exp(x) if key.endswith("a") else x)[:, None]
        elif "ssm_norm" in key:
            x = x.reshape(config.get("mamba_n_groups", config.get("n_groups", 1)), -1)
        elif "conv1d.weight" in key:
            x = x[:, 0]
        if "ffn_input" in key:
            for part, half in zip(["gate", "up"], np.split(x, 2, axis=-2), strict=True):
                result[key.replace("input", part)] = np.ascontiguousarray(half)
        elif not re.search("ssm_(in|out).bias", key):
            result[key] = x
    if name == "llama3":
        wavelengths = 2 * np.pi * 500.0 ** (np.arange(8) / 8)
        smooth = np.clip((64 / wavelengths - 1) / 3, 0, 1)
        result["rope_freqs.weight"] = (1 / ((1 - smooth) / 8 + smooth)).astype(np.float32)
    return result


def metadata(name):
    config = tiny.CONFIGS[name]
    keys = {
        "block_count": 2,
        "context_length": 2048,
        "embedding_length": 32,
        "feed_forward_length": config.get("intermediate_size", 0),
        "attention.head_count": config.get("num_attention_heads", 0),
        "attention.head_count_kv": config.get("num_key_value_heads"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-5),
        "attention.scale": config.get("attention_multiplier"),
        "rope.freq_base": config.get("rope_theta"),
        "embedding_scale": config.get("embedding_multiplier"),
        "residual_scale": config.get("residual_multiplier"),
        "logit_scale": config.get("logits_scaling"),
        "expert_count": config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
    }
    if name in ("llama3", "qwen3"):
        keys["attention.key_length"] = config["head_dim"]
    if name == "qwen2":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}
    if architecture(name) in ("granitehybrid", "mamba2"):
        keys |= {
            "ssm.inner_size": 64,
            "ssm.conv_kernel": config.get("conv_kernel", 4),
            "ssm.state_size": config.get("state_size", 16),
            "ssm.group_count": config.get("mamba_n_groups", config.get("n_groups", 1)),
            "ssm.time_step_rank": config.get("num_heads", 8),
        }
    if architecture(name) == "granitehybrid":
        is_mamba = [kind in ("mamba", "linear_attention") for kind in config["layer_types"]]
        keys["attention.head_count_kv"] = [0 if mamba else 2 for mamba in is_mamba]
        keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    return {f"{architecture(name)}.{key}": x for key, x in keys.items() if x is not None}


def byte_vocabulary(merges=(), pre="gpt-2"):
    """`scripted.byte_tokenizer`, as GGUF's keys."""
    ids = scripted.byte_tokenizer(merges).get_vocab()
    tokens = sorted(ids, key=ids.get)
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [3 if text in scripted.SPECIAL else 1 for text in tokens],
        "merges": [" ".join(pair) for pair in merges] or ["no such"],
        "bos_token_id": scripted.BOS,
        "eos_token_id": scripted.END_OF_TEXT,
        "eot_token_id": scripted.END_OF_TURN,
        "add_bos_token": True,
    }
    prefixed = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return prefixed | {"tokenizer.chat_template": scripted.TEMPLATE}


def write(path, name="llama", keys=(), weights=(), **layout):
    """`keys` and `weights` are changes: None removes one, and (bytes, type) is a packed tensor."""
    keys = metadata(name) | dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", architecture(name)), **layout)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, x in (tensors(name) | dict(weights)).items():
        if x is not None:
            data, kind = x if isinstance(x, tuple) else (x, None)
            writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
