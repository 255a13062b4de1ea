import itertools
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._files import tensors
from jaxops._files.gguf import container
from jaxops._quant.formats import FORMATS
from tests.files import samples
from tests.files.samples import TYPES, assert_same_model, gguf
from tests.models import tiny
from tests.support import assert_close, assert_same_bits, normal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a modèl 模型.gguf"


@jax.jit
def logits(model, tokens):
    return model(tokens[None], model.init_cache(1, len(tokens), dtype=jnp.float32))[0][0]


@pytest.mark.parametrize("name", samples.FAMILIES)
def test_each_family_loads_as_its_safetensors_do(tmp_path, path, name, monkeypatch):
    expected = jaxops.load(samples.folder(tmp_path, name))
    monkeypatch.setattr(tensors, "_CHUNK_VALUES", 5 * 32)  # Chunks then end inside heads.
    model = jaxops.load(samples.write(path, name))
    assert_same_model(model, expected)
    assert model.tokenizer is None


@pytest.mark.parametrize("name", ["llama", "hybrid-experts"])
def test_the_logits_are_those_of_transformers(path, name):
    model = jaxops.load(str(samples.write(path, name)))
    assert_close(logits(model, tiny.TOKENS), tiny.logits(name), 1e-4)


def test_the_divisors_of_rope_are_applied(tmp_path, path):
    divisors = samples.tensors("llama3")["rope_freqs.weight"]
    assert (divisors.min(), divisors.max()) == (1, 8)
    tokens = np.arange(256) * 7 % tiny.VOCAB
    expected = logits(jaxops.load(samples.folder(tmp_path, "llama3")), tokens)
    assert_close(logits(jaxops.load(samples.write(path, "llama3")), tokens), expected, 1e-4)


def fused(name, parts, whole, suffixes):
    """The changes that the converter's `--fuse-*` options make."""
    changes, stored = {}, samples.tensors(name)
    for layer, suffix in itertools.product((0, 1), suffixes):
        keys = [f"blk.{layer}.{part}.{suffix}" for part in parts]
        if keys[0] in stored:
            joined = np.concatenate([stored[key] for key in keys], axis=int("exps" in whole))
            changes |= dict.fromkeys(keys) | {f"blk.{layer}.{whole}.{suffix}": joined}
    assert changes
    return changes


QKV = ["attn_q", "attn_k", "attn_v"], "attn_qkv"


@pytest.mark.parametrize(
    ("name", "parts", "whole", "suffixes"),
    [
        ("llama3", *QKV, ["weight", "bias"]),
        ("qwen2", *QKV, ["weight"]),
        ("hybrid-experts", *QKV, ["weight"]),
        ("hybrid-experts", ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", ["weight"]),
    ],
)
def test_fused_tensors_load_as_their_parts_do(tmp_path, path, name, parts, whole, suffixes):
    model = jaxops.load(samples.write(path, name, weights=fused(name, parts, whole, suffixes)))
    assert_same_model(model, jaxops.load(samples.folder(tmp_path, name)))


def wide_mlp(down):
    """Widens the MLPs to 256, which every format's blocks divide."""
    weights = {
        f"blk.{i}.ffn_{x}.weight": normal(i, 256, 32) for i in (0, 1) for x in ("gate", "up")
    }
    return weights | {"blk.0.ffn_down.weight": normal(2, 32, 256), "blk.1.ffn_down.weight": down}


@pytest.mark.parametrize("format", FORMATS)
def test_a_tensor_stays_in_its_own_type_whatever_the_files_label(path, format):
    kind = TYPES[format.upper()]
    shape = gguf.quant_shape_to_byte_shape((32, 256), kind)
    data = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    model = jaxops.load(
        samples.write(path, "llama", {"general.file_type": 1}, wide_mlp((data, kind)))
    )
    [weight] = tiny.block(model, 1, 1)["output"].matrices
    assert (weight.format, weight.shape, weight.global_scale) == (format, (32, 256), None)
    assert_same_bits(weight.to_ggml(), data)


def test_packed_queries_and_keys_are_reordered_and_types_stay_apart(path):
    kinds = {f"blk.0.attn_{x}.weight": TYPES.BF16 if x == "v" else TYPES.Q8_0 for x in "qkv"}
    stored = samples.tensors("llama")
    weights = {key: (gguf.quantize(stored[key], kind), kind) for key, kind in kinds.items()}
    both, values = tiny.block(jaxops.load(samples.write(path, weights=weights)), 0, 0)[
        "input"
    ].matrices
    q, k, v = (tiny.tensors("llama")[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv")
    assert_same_bits(both.to_ggml(), gguf.quantize(np.concatenate([q, k]), TYPES.Q8_0))
    assert_same_bits(values, v.astype(jnp.bfloat16))


def test_an_nvfp4_tensor_gets_its_global_scale(path):
    data = np.full((32, 4 * 36), 0x22, np.uint8)
    weights = wide_mlp((data, TYPES.NVFP4)) | {
        "blk.1.ffn_down.scale": np.float32([0.25]),
        "blk.1.ffn_down.input_scale": np.float32([7]),
    }
    [weight] = tiny.block(jaxops.load(samples.write(path, weights=weights)), 1, 1)[
        "output"
    ].matrices
    assert_same_bits(jaxops.dequantize(weight), gguf.dequantize(data, TYPES.NVFP4) * 0.25)


def test_another_alignment_is_followed(tmp_path, path):
    model = jaxops.load(samples.write(path, keys={"general.alignment": 1024}))
    assert_same_model(model, jaxops.load(samples.folder(tmp_path, "llama")))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_loads_from_any_of_its_files(tmp_path, path, small_first_shard):
    samples.write(path, split_max_tensors=8, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3 + small_first_shard
    for part in (parts[0], parts[-1]):
        assert_same_model(jaxops.load(part), jaxops.load(samples.folder(tmp_path, "llama")))

    parts[1].rename(path)
    with pytest.raises(FileNotFoundError, match=r"00002-of-0000.\.gguf is missing"):
        jaxops.load(parts[0])
    with pytest.raises(ValueError, match=r"is part 2 of ., but is not named so"):
        jaxops.load(path)


def assert_refused(path, message):
    with pytest.raises(ValueError, match=message) as error:
        jaxops.load(path)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "gemma2"}, "architecture 'gemma2' is not supported"),
        ({"llama.expert_count": 8}, "blk.0.ffn_down_exps.weight is missing"),
        ({"llama.block_count": 10**9}, "block_count must be an integer from 1 to 4096"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, "has the tensor 'blk.1.attn_k.weight'"),
        ({"llama.embedding_length": None}, "has no llama.embedding_length"),
        ({"llama.embedding_length": 64}, r"token_embd.weight is \[48, 32\], but the metadata"),
        ({"llama.attention.head_count_kv": [2, 0]}, "head_count_kv must be at least 1"),
        ({"llama.rope.scaling.type": "ntk"}, "RoPE kind 'ntk'"),
        ({"llama.rope.scaling.type": "longrope"}, "rope_factors_short.weight must be 4 positive"),
        ({"llama.rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier = 0.1"),
        ({"llama.rope.dimension_count": 4}, "dimension_count must be 8"),
        ({"llama.attention.causal": False}, "attention.causal = False is not supported"),
        ({"llama.attention.scale": 0.5}, "attention.scale = 0.5"),
        ({"llama.attention.sliding_window": 4}, "sliding_window must be at least the context"),
        ({"llama.expert_group_count": 2}, "expert_group_count = 2"),
        ({"llama.nextn_predict_layers": 1}, "nextn_predict_layers = 1"),
        ({"prism.hadamard.version": 1}, "rotated, as 'prism.hadamard.version' says"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer model 'bert'"),
        (samples.byte_vocabulary(pre="kimi-k2"), "pre-tokenizer 'kimi-k2' is not supported"),
        (samples.byte_vocabulary(pre=None), "has no tokenizer.ggml.pre"),
    ],
)
def test_bad_metadata_is_refused_in_one_line(path, keys, message):
    assert_refused(samples.write(path, keys=keys), message)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (wide_mlp((np.zeros((32, 50), np.uint8), TYPES.IQ1_S)), "in the type IQ1_S.* F32, .*IQ3_S"),
        ({"blk.0.attn_qkv.weight": normal(0, 48, 32)}, r"attn_qkv.weight is \[48, 32\]"),
        ({"blk.0.attn_qkv.weight": normal(0, 64, 32)}, "has the tensor 'blk.0.attn_k.weight'"),
        ({"output.bias": np.zeros(48, np.float32)}, "has the tensor 'output.bias'"),
        ({"blk.0.ffn_up.scale": np.float32([2])}, "has the tensor 'blk.0.ffn_up.scale'"),
        ({"rope_freqs.weight": np.float32([1, 1, 0, 1])}, "must be 4 positive floats"),
    ],
)
def test_a_tensor_that_cannot_be_run_is_refused_in_one_line(path, weights, message):
    assert_refused(samples.write(path, weights=weights), message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "is truncated: .* the tensor '.*' ends at"),
        (lambda data: data[:300], "is truncated"),
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs", "not a GGUF file: it starts with b'version http"),
        (lambda data: b"GGUF" + struct.pack("<I", 1) + data[8:], "is version 1 GGUF"),
        (lambda data: b"GGUF" + struct.pack(">I", 3) + data[8:], "is big-endian GGUF"),
    ],
)
def test_a_cut_file_or_one_of_another_kind_is_refused_in_one_line(path, damage, message):
    path.write_bytes(damage(samples.write(path).read_bytes()))
    assert_refused(path, message)


def test_lists_of_texts_are_read_whole_or_refused_wherever_they_are_cut(path):
    texts = ["é" * n for n in [*range(200), 5000, 0, 4092, 4091, 1, 0]]
    writer = gguf.GGUFWriter(path, "none")
    writer.add_array("texts", texts)
    writer.add_array("more", ["a", "b"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    found = container.read(path).metadata
    assert (found["texts"], found["more"]) == (texts, ["a", "b"])
    whole = path.read_bytes()
    for size in [*range(100, len(whole), 997), *range(len(whole) - 70, len(whole))]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="ends within its header"):
            container.read(path)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(FileNotFoundError, match=r"models/absent\.gguf does not exist"):
        jaxops.load("models/absent.gguf")
