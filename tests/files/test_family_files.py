"""The layouts in which the later families come, and what GGUF cannot say of them."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._files import tensors
from jaxops._files.gguf import container
from jaxops._files.gguf.container import Container
from jaxops._models.saving import save_gguf
from tests.files import samples
from tests.files.samples import TYPES, assert_same_model, gguf
from tests.models import tiny
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def written(path, name):
    save_gguf(samples.folder(path.parent, name), path, "f32")
    return container.read(path)


def rewritten(path, old, keys=(), weights=()):
    """A copy with changes, among which None removes a tensor."""
    every = old.tensors | {
        name: x if x is None else tensors.computed(x.shape, x.copy)
        for name, x in dict(weights).items()
    }
    new = Container(old.metadata | dict(keys), {name: x for name, x in every.items() if x})
    with (changed := path.with_name("changed.gguf")).open("wb") as file:
        container.write(file, new, lambda fraction: None)
    return changed


@pytest.mark.parametrize("name", samples.LATER_FAMILIES)
def test_each_comes_back_from_gguf(tmp_path, path, name, monkeypatch):
    expected = jaxops.load(samples.folder(tmp_path, name))
    monkeypatch.setattr(tensors, "_CHUNK_VALUES", 5 * 32)
    written(path, name)
    assert_same_model(jaxops.load(path), expected)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"query_pre_attn_scalar": 5}, "scale = 0.447.*, where it would take 0.25"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "base = 30.0, where"),
        ("gpt-oss", {"swiglu_limit": 2.0}, "limit = 2.0, where it would take 7.0"),
        ("qwen3-mixed", {}, "layers that have no experts"),
        ("qwen3-experts", {"norm_topk_prob": False}, "normalized = False"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 1]}, "with rope = None"),
        ("qwen3", {"rope_scaling": {"rope_type": "proportional"}}, "RoPE kind"),
    ],
)
def test_what_would_come_back_as_another_model_is_not_written(path, name, changes, message):
    with pytest.raises(ValueError, match=message):
        save_gguf(samples.folder(path.parent, name, **changes), path, "f32")
    assert not path.exists()


def test_fused_delta_tensors_load_and_a_draft_layer_is_kept_but_not_run(path):
    old, changes = written(path, "qwen3.5"), {"blk.2.nextn.eh_proj.weight": normal(0, 32, 64)}
    fused = {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    }
    for whole, parts in fused.items():
        names = [f"blk.0.{part}.weight" for part in parts]
        joined = np.concatenate([old.tensors[name].values() for name in names])
        changes |= dict.fromkeys(names) | {f"blk.0.{whole}.weight": joined}
    keys = {
        "qwen35.block_count": np.uint32(3),
        "qwen35.nextn_predict_layers": np.uint32(1),
        "qwen35.attention.recurrent_layers": np.array([True, False, False]),
    }
    changed = rewritten(path, old, keys, changes)
    assert_same_model(jaxops.load(changed), jaxops.load(path))
    save_gguf(changed, path.with_name("small.gguf"), "q8_0")
    kept = container.read(path.with_name("small.gguf")).tensors["blk.2.nextn.eh_proj.weight"]
    assert_same_bits(kept.values(), normal(0, 32, 64))
    with pytest.raises(ValueError, match=r"has the tensor 'blk\.3\.attn_k\.weight'"):
        jaxops.load(rewritten(path, old, keys, {"blk.3.attn_k.weight": normal(0, 32, 32)}))


def test_a_layer_that_borrows_may_have_keys_of_its_own(path):
    spare = {"blk.3.attn_k.weight": normal(0, 32, 32), "blk.3.attn_k_norm.weight": normal(0, 16)}
    changed = rewritten(path, written(path, "gemma4"), weights=spare)
    assert_same_model(jaxops.load(changed), jaxops.load(path))


@pytest.mark.parametrize(
    ("name", "outer", "prefix"),
    [
        ("qwen3.5", "qwen3_5", "model.language_model."),
        ("gemma3", "gemma3", "language_model.model."),
        ("gemma4", "gemma4", "model.language_model."),
        ("gemma4-unified", "gemma4_unified", "model.language_model."),
    ],
)
def test_the_text_of_a_model_that_also_sees_loads_alone(tmp_path, name, outer, prefix):
    weights = {re.sub(r"^model\.", prefix, key): x for key, x in tiny.tensors(name).items()}
    others = "model.visual.pos_embed.weight", "vision_tower.norm.weight", "mtp.fc.weight"
    folder = tiny.write(
        tmp_path / "both", name, weights=weights | dict.fromkeys(others, normal(0, 4))
    )
    nested = {"model_type": outer, "text_config": tiny.CONFIGS[name], "eos_token_id": [2, 3]}
    (folder / "config.json").write_text(json.dumps(nested | {"vision_config": {"depth": 1}}))
    model = jaxops.load(folder)
    assert_same_model(model, jaxops.load(tiny.write(tmp_path / "text", name)))
    assert model.config.end_tokens == (2, 3)


def test_gemma_4_caps_its_logits_unless_the_file_says_not_to(path):
    old = written(path, "gemma4-experts")
    assert jaxops.load(path).config.logits_softcap is None
    del old.metadata["gemma4.final_logit_softcapping"]
    assert jaxops.load(rewritten(path, old)).config.logits_softcap == 30


def test_the_attention_factor_that_llama_cpp_ignores_changes_nothing(path):
    keys = {"qwen3moe.rope.scaling.yarn_attn_factor": np.float32(0.878)}
    changed = rewritten(path, written(path, "qwen3-experts"), keys)
    assert_same_model(jaxops.load(changed), jaxops.load(path))


def test_an_index_may_list_every_expert_of_a_large_model(tmp_path):
    folder = tiny.write(tmp_path, "llama")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    names = (
        f"model.language_model.layers.9.mlp.experts.{i}.gate_proj.weight_scale"
        for i in range(125_000)
    )
    index = {"weight_map": dict.fromkeys(names, "part.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    assert jaxops.load(folder).config.vocab_size == tiny.VOCAB


def test_experts_in_mxfp4_stay_packed(tmp_path):
    rng, weights, expected = np.random.default_rng(0), tiny.tensors("gpt-oss"), {}
    for key in [key for key in weights if key.endswith("_proj")]:
        count, width, height = weights.pop(key).shape
        codes = rng.integers(16, size=(count, height, width // 32, 32), dtype=np.uint8)
        scales = rng.integers(120, 130, size=codes.shape[:-1], dtype=np.uint8)
        weights[f"{key}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        weights[f"{key}_scales"] = scales
        values = codes.view(jnp.float4_e2m1fn).astype(float) * 2.0 ** (scales[..., None] - 127.0)
        expected[key] = values.reshape(count, height, width)
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    maps = tiny.block(jaxops.load(tiny.write(tmp_path, "gpt-oss", weights=weights, **config)), 1, 1)
    both, down = (expected[f"model.layers.1.mlp.experts.{x}_proj"] for x in ("gate_up", "down"))
    for name, values in ("input", np.hstack([both[:, ::2], both[:, 1::2]])), ("output", down):
        [matrix] = maps["experts"][name].matrices
        assert matrix.format == "mxfp4"
        np.testing.assert_array_equal(
            gguf.dequantize(np.asarray(matrix.to_ggml()), TYPES.MXFP4), values
        )
    weights[f"{key}_scales"][0, 0, 0] = 255
    with pytest.raises(ValueError, match="holds a scale that is NaN"):
        jaxops.load(tiny.write(tmp_path, "gpt-oss", weights=weights, **config))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5", {"linear_num_value_heads": 3}, "2 key heads do not divide 3 value heads"),
        ("qwen3.5", {"linear_num_value_heads": 2**30}, "linear_num_value_heads must be"),
        ("qwen3.5", {"linear_num_value_heads": 34}, "over 16 value heads for each key head"),
        ("qwen3.5", {"partial_rotary_factor": 2}, "partial_rotary_factor must be at most 1"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0 is not"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation = 'relu' is not"),
        (
            "gemma3",
            {"rope_parameters": {"rope_theta": 5}},
            "rope_parameters must be given for each",
        ),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        (
            "gemma4",
            {"per_layer_config": {"01": {"skip": ["mlp"]}}},
            "per_layer_config: 01 = {'skip",
        ),
        ("gemma4", {"num_kv_shared_layers": 3}, "layer 1 shares keys and values, but none"),
        ("nemotron", {"hybrid_override_pattern": "M?*"}, "has the type '?'"),
        ("nemotron", {"mlp_hidden_act": "silu"}, "mlp_hidden_act = 'silu' is not"),
        ("nemotron-experts", {"n_group": 3}, "3 of 8 experts from 2 of 3 groups"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "must be 3 positive"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "of the kind 'longrope'"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must be a list of 4 flags"),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot use 5 of 4 experts"),
    ],
)
def test_a_bad_config_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jaxops.load(tiny.write(tmp_path, name, **changes))
