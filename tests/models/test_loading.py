import json
import math
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxops
from jaxops._files import tensors
from jaxops._models import memory
from tests.models import scripted, tiny
from tests.support import assert_close, assert_same_bits


def assert_same_model(actual, expected):
    jax.tree.map(assert_same_bits, actual, expected)


def float32_logits(model):
    return model(tiny.TOKENS[None], model.init_cache(1, 32, dtype=jnp.float32))[0][0]


def write_shards(folder, name):
    tiny.write(folder, name)
    (folder / "model.safetensors").unlink()
    weights = tiny.tensors(name)
    shards = {tensor: f"part-{i % 3}.safetensors" for i, tensor in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({key: x for key, x in weights.items() if shards[key] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def test_shards_load_like_one_file(tmp_path):
    whole = jaxops.load(tiny.write(tmp_path / "whole", "llama"))
    assert_same_model(jaxops.load(str(write_shards(tmp_path / "in shards", "llama"))), whole)
    assert whole.tokenizer is None


def test_the_spellings_of_transformers_5_load_like_the_old_ones(tmp_path):
    renames = {
        "moe.input_linear.weight": "moe.experts.gate_up_proj",
        "moe.output_linear.weight": "moe.experts.down_proj",
        "router.layer.weight": "router.weight",
    }
    weights = {
        re.sub("|".join(renames), lambda old: renames[old[0]], key): x
        for key, x in tiny.tensors("hybrid-experts").items()
    }
    assert weights.keys() != tiny.tensors("hybrid-experts").keys()
    old = {"position_embedding_type": "rope", "time_step_limit": [0, math.inf]}
    new = old | {
        "layer_types": None,
        "layers_block_type": ["linear_attention", "full_attention"],
        "time_step_limit": [0.0, {"__float__": "Infinity"}],
        "rope_theta": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    }
    assert_same_model(
        jaxops.load(tiny.write(tmp_path / "new", "hybrid-experts", weights=weights, **new)),
        jaxops.load(tiny.write(tmp_path / "old", "hybrid-experts", **old)),
    )


def test_settings_that_do_nothing_are_accepted(tmp_path):
    idle = {"is_causal": True, "layer_types": ["full_attention"] * 2, "min_length": 0}
    assert_same_model(
        jaxops.load(tiny.write(tmp_path / "with", "llama", **idle)),
        jaxops.load(tiny.write(tmp_path / "without", "llama")),
    )


@pytest.mark.parametrize("key", ["original_max_position_embeddings", "max_position_embeddings"])
def test_llama3s_original_context_may_be_at_the_top_level(tmp_path, key):
    inner = 8192 if key.startswith("original") else None
    rope = tiny.CONFIGS["llama3"]["rope_scaling"] | {"original_max_position_embeddings": inner}
    model = jaxops.load(tiny.write(tmp_path / "top", "llama3", rope_scaling=rope, **{key: 64}))
    assert model.config.layers == jaxops.load(tiny.write(tmp_path, "llama3")).config.layers


@pytest.mark.parametrize("name", ["hadamard_packing.json", "adapter_config.json"])
def test_weights_that_are_rotated_or_have_an_adapter_are_refused(tmp_path, name):
    (tiny.write(tmp_path, "llama") / name).write_text("{}")
    with pytest.raises(ValueError, match=f"has {name}: .*(not supported|as `lora`)"):
        jaxops.load(tmp_path)


def test_a_missing_window_differs_from_a_null_one(tmp_path):
    assert jaxops.load(tiny.write(tmp_path, "llama", model_type="mistral")).config.blocks[0].window
    folder = tiny.write(tmp_path, "mistral", sliding_window=None)
    assert jaxops.load(folder).config.blocks[0].window is None


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_weights_keep_the_files_dtype(tmp_path, dtype):
    weights = {key: x.astype(dtype) for key, x in tiny.tensors("llama").items()}
    model = jaxops.load(tiny.write(tmp_path, "llama", weights=weights))
    assert {x.dtype for x in jax.tree.leaves(model)} == {jnp.dtype(dtype)}
    widened = {key: x.astype(np.float32) for key, x in weights.items()}
    exact = jaxops.load(tiny.write(tmp_path, "llama", weights=widened))
    assert_same_model(jax.tree.map(lambda x: np.asarray(x, np.float32), model), exact)
    with jaxops.options(implementation="xla"):  # A kernel may round x to the weights' dtype.
        assert_close(*(float32_logits(x) for x in (model, exact)), 1e-4)


def test_projections_of_different_types_stay_apart(tmp_path):
    weights = tiny.tensors("llama")
    key = "model.layers.0.self_attn.k_proj.weight"
    weights[key] = weights[key].astype(np.float16)
    model = jaxops.load(tiny.write(tmp_path, "llama", weights=weights))
    assert [len(tiny.block(model, layer, 0)["input"].matrices) for layer in (0, 1)] == [3, 1]
    assert_close(model(tiny.TOKENS[None])[0][0], tiny.logits("llama"), 1e-2)


def test_quantising_piece_by_piece_gives_ggmls_bytes(tmp_path, monkeypatch):
    gguf = pytest.importorskip("gguf")
    monkeypatch.setattr(tensors, "_CHUNK_VALUES", 24 * 32)
    fractions = []
    model = jaxops.load(tiny.write(tmp_path, "llama"), quantize="Q4_0", progress=fractions.append)
    weights, types = tiny.tensors("llama"), gguf.GGMLQuantizationType
    qkv = np.concatenate([weights[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "qkv"])
    for packed, values, kind in [
        (tiny.block(model, 1, 0)["input"].matrices[0], qkv, types.Q4_0),
        (model.weights.embedding, weights["model.embed_tokens.weight"], types.Q4_0),
        (model.weights.head, weights["lm_head.weight"], types.Q8_0),
    ]:
        assert_same_bits(packed.to_ggml(), gguf.quantize(values, kind))
    assert fractions == sorted(fractions) and fractions[0] < 0.1 and fractions[-1] == 1


def test_a_quantised_hybrid_stays_close(tmp_path):
    model = jaxops.load(tiny.write(tmp_path, "hybrid-experts"), quantize="q8_0")
    weights = tiny.block(model, 0, 1)
    assert weights["experts"]["output"].matrices[0].format == "q8_0"
    assert weights["router"]["weight"].dtype == jnp.float32
    errors = np.abs(model(tiny.TOKENS[None])[0][0] - tiny.logits("hybrid-experts")).max(axis=-1)
    # The median, since rounding can send a token to another expert.
    assert np.median(errors) < 0.05 * np.abs(tiny.logits("hybrid-experts")).max()


def test_a_tied_head_stays_at_q8_0(tmp_path):
    model = jaxops.load(tiny.write(tmp_path, "granite"), quantize="q4_0")
    assert (model.weights.embedding.format, model.weights.head) == ("q8_0", None)


def test_rows_that_are_no_whole_blocks_stay_dense(tmp_path):
    with pytest.warns(UserWarning, match="rows of 48 stay unquantised"):
        model = jaxops.load(tiny.write(tmp_path, "qwen3"), quantize="q8_0")
    assert tiny.block(model, 0, 0)["output"].matrices[0].dtype == jnp.float16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2' is not supported"),
        ({"model_type": None}, "has no model_type"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "4"}}, "factor must be a positive"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE kind 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters must be the same for every"),
        (
            {
                "rope_theta": None,
                "rope_parameters": {"rope_theta": 500.0},
                "rope_scaling": {"type": "linear", "factor": 2.0},
            },
            "is ambiguous",
        ),
        ({"is_causal": False}, "is_causal = False is not supported"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention = True"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ({"attention_chunk_size": 4}, "attention_chunk_size"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types has the type"),
        ({"hidden_act": "gelu"}, "hidden_act must be silu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with 'awq'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer from 1 to"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"hidden_size": "32"}, "hidden_size must be an integer"),
        ({"num_key_value_heads": 3}, "3 KV heads do not divide 4"),
        ({"intermediate_size": 2**30}, r"gate_proj.weight is \[64, 32\], but config.json implies"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps must be a positive number"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be an id"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "conv"]}, "type 'conv'"),
    ],
)
def test_a_bad_config_is_refused_in_one_line(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message) as error:
        jaxops.load(tiny.write(tmp_path, "llama", **changes))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "part-1.safetensors"]
)
def test_a_missing_or_cut_file_is_named(tmp_path, name):
    path = write_shards(tmp_path, "llama") / name
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match=name):
        jaxops.load(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        jaxops.load(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    tiny.write(tmp_path, "llama")
    folder = write_shards(tmp_path / "inner", "llama")
    index = {"weight_map": dict.fromkeys(tiny.tensors("llama"), "../model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="not a file in its own folder"):
        jaxops.load(folder)


def test_integer_tensors_are_refused(tmp_path):
    weights = tiny.tensors("llama") | {"lm_head.weight": np.zeros((tiny.VOCAB, 32), np.int8)}
    with pytest.raises(ValueError, match=r"lm_head\.weight is I8"):
        jaxops.load(tiny.write(tmp_path, "llama", weights=weights))


def test_bad_sources_and_formats_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a hub id"):
        jaxops.load(str(tmp_path / "absent"))
    with pytest.raises(ValueError, match="is not a GGUF file"):
        jaxops.load(tiny.write(tmp_path, "llama") / "config.json")
    with pytest.raises(ValueError, match="quantize must be one of"):
        jaxops.load(tmp_path, quantize="q3")


def test_files_as_windows_saves_them_load_alike_or_name_their_encoding(tmp_path):
    folder = scripted.write(tmp_path / "my modèles 模型")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}\né\n{{ messages[0].content }}")
    before, chat = jaxops.load(folder), [{"role": "user", "content": "hi"}]
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    after = jaxops.load(folder)
    assert after.config == before.config
    assert after.tokenizer.encode_chat(chat) == before.tokenizer.encode_chat(chat)
    (folder / "config.json").write_text("{}", "utf-16")
    with pytest.raises(ValueError, match=r"config\.json is not UTF-8"):
        jaxops.load(folder)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU shares host memory")
def test_the_device_uses_the_loaded_memory_without_a_copy():
    arena = memory.Arena()
    for shape in [(3,), (5, 7)]:
        values = arena.empty(shape, jnp.bfloat16)
        assert jax.device_put(values).unsafe_buffer_pointer() == values.ctypes.data


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU shares host memory")
def test_a_slow_thread_that_touches_pages_overwrites_no_weight(monkeypatch):
    touch, arena = memory._touch, memory.Arena()
    monkeypatch.setattr(memory, "_touch", lambda pages: time.sleep(0.01) or touch(pages))
    monkeypatch.setattr(memory, "_STRETCH_BYTES", 1 << 14)
    arrays = []
    with arena.expecting(100_000):
        for size in 1, 16_321, 16_384, 3, 50_000, 50_000:
            arrays.append(arena.empty((size,), np.uint8))
            arrays[-1].fill(1)
        time.sleep(0.1)
    assert all(x.all() for x in arrays)


@pytest.mark.filterwarnings("error")
def test_a_stored_head_beats_the_tie_unless_it_is_the_table(tmp_path):
    weights = tiny.tensors("llama")
    weights["lm_head.weight"] = head = weights["model.embed_tokens.weight"].copy()

    def load():
        return jaxops.load(tiny.write(tmp_path, "llama", weights=weights, tie_word_embeddings=True))

    assert load().weights.head is None
    head[-1, -1] += 1
    assert_same_bits(load().weights.head, head)


def test_tensors_that_the_config_leaves_out_are_named(tmp_path):
    with pytest.warns(UserWarning, match=r"no place for \d+ .* 'model\.layers\.1\."):
        jaxops.load(tiny.write(tmp_path, "llama", num_hidden_layers=1))
