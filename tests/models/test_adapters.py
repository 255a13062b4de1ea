"""LoRA, against a checkpoint whose matrices NumPy has changed."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxops
from jaxops import LoRA
from tests.devices.support import make_mesh
from tests.files import samples
from tests.models import tiny
from tests.ops.weights import random_blocks
from tests.support import assert_close, assert_same_bits

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = jax.random.key(0)
TENSOR = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return jaxops.load(tiny.write(tmp_path_factory.mktemp("llama"), "llama"))


def merged_by_hand(folder, name, lora):
    weights = tiny.tensors(name)
    for module, pair in lora.weights.items():
        key = f"{module}.weight"
        key = key if key in weights else key.replace("model", "backbone")
        weights[key] = weights[key] + 2 / len(pair["A"]) * pair["B"] @ pair["A"]
    return jaxops.load(tiny.write(folder / "by hand", name, weights=weights))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_merging_adds_the_products(tmp_path, name):
    model = jaxops.load(tiny.write(tmp_path, name))
    lora = tiny.adapter(model)
    expected = merged_by_hand(tmp_path, name, lora)
    jax.tree.map(assert_close, model.with_adapter(lora).merge(), expected)


@pytest.mark.parametrize(("name", "axes"), [("llama3", {"model": 2, "data": 2})])
def test_an_adapter_runs_merges_and_saves_on_a_mesh(tmp_path, name, axes):
    model = jaxops.load(tiny.write(tmp_path, name), mesh=make_mesh(**axes))
    tuned, tokens = model.with_adapter(lora := tiny.adapter(model)), np.stack([tiny.TOKENS] * 2)
    expected = merged_by_hand(tmp_path, name, lora)
    assert_close(tuned.token_logprobs(tokens), expected.token_logprobs(tokens), 1e-4)
    jaxops.save(tuned.merge(), tmp_path / "saved")
    jax.tree.map(assert_close, jaxops.load(tmp_path / "saved"), expected)


def test_an_engine_runs_adapters_and_swaps_them(tmp_path, llama):
    first, second = tiny.adapter(llama, ["v_proj"]), tiny.adapter(llama, ["o_proj", "v_proj"], 2)
    both = llama.with_adapter(first).with_adapter(second)
    engine = jaxops.Engine(both, cache_dtype="f32")
    for model in both, llama.with_adapter(jax.tree.map(np.zeros_like, first)).with_adapter(second):
        engine.model = model
        expected = model.merge().token_logprobs(tiny.TOKENS[None])[0]
        assert_close(engine.score([tiny.TOKENS.tolist()])[0], expected, 1e-4)
    assert_close(
        expected, merged_by_hand(tmp_path, "llama", second).token_logprobs(tiny.TOKENS[None])[0]
    )
    with pytest.raises(ValueError, match="shape of adapters"):
        engine.model = llama


def test_a_new_adapter_changes_no_bit_and_copies_nothing(tmp_path):
    model = jaxops.load(tiny.write(tmp_path, "llama"), quantize="q8_0")
    lora = LoRA.create(RNG, model, rank=32, targets=["down_proj", "0.self_attn.k_proj"])
    assert sorted(x.shape for x in jax.tree.leaves(lora)) == sorted(
        [(32, 64), (32, 32)] * 2 + [(32, 32), (16, 32)]
    )
    a = np.asarray(lora.weights["model.layers.1.mlp.down_proj"]["A"])
    assert min(a.max(), -a.min()) > 0.99 / 8 and np.abs(a).max() <= 1 / 8
    tuned = model.with_adapter(lora)
    assert tuned.weights is model.weights
    assert_same_bits(*(x.hidden_states(tiny.TOKENS[None]) for x in (tuned, model)))


@pytest.mark.parametrize("mix", ["q4_0", "nvfp4"])
def test_merging_keeps_formats_and_the_bytes_of_other_matrices(tmp_path, mix):
    model = jaxops.load(samples.wide(tmp_path, "llama", layers=1), quantize=mix)
    lora = tiny.adapter(model, ["q_proj"])
    merged = model.with_adapter(lora).merge()
    assert jax.tree.structure(merged) == jax.tree.structure(model)
    assert merged.weights.embedding is model.weights.embedding
    old, new = (
        np.asarray(jaxops.dequantize(*tiny.block(x, 0, 0)["input"].matrices))
        for x in (model, merged)
    )
    [pair] = lora.weights.values()
    change = 2 / 3 * pair["B"] @ pair["A"]
    assert np.linalg.norm(new[:256] - old[:256] - change) < 0.4 * np.linalg.norm(change)
    assert_same_bits(new[256:], old[256:])


def test_merging_into_a_format_that_can_only_be_read_is_refused(tmp_path):
    model = jaxops.load(samples.wide(tmp_path, "llama", layers=1))
    matrices = tiny.block(model, 0, 0)["input"].matrices
    packed = random_blocks("iq3_s", *matrices[0].shape)
    model = jax.tree.map(lambda x: packed if x is matrices[0] else x, model)
    with pytest.raises(ValueError, match=r"attn_q.*IQ3_S can only be read"):
        model.with_adapter(tiny.adapter(model, ["q_proj"])).merge()


def test_files_come_back_and_apply_on_loading(tmp_path, llama):
    lora = tiny.adapter(llama, r".*\.1\..*_proj", rslora=True)
    (tmp_path / "notes.txt").write_text("kept")
    tiny.adapter(llama).save(tmp_path)
    lora.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "kept"
    loaded = jaxops.load(tiny.write(tmp_path / "model", "llama"), lora=tmp_path)
    jax.tree.map(assert_same_bits, loaded, llama.with_adapter(lora))
    with pytest.raises(ValueError, match="holds NaN or infinity"):
        jax.tree.map(lambda x: x * np.nan, lora).save(tmp_path)
    with pytest.raises(ValueError, match="give an adapter as `lora`"):
        jaxops.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({key: value}, f"{key} = .* is not supported") for key, value in {
            "use_dora": True, "modules_to_save": ["lm_head"], "bias": "all", "lora_bias": True,
            "init_lora_weights": "pissa", "peft_type": "IA3", "task_type": "SEQ_CLS",
            "target_parameters": ["down_proj"], "layer_replication": [[0, 2]],
            "alora_invocation_tokens": [1], "trainable_token_indices": [1], "of_next_year": {},
        }.items()),
        ({"r": 4}, r"is \[3, 32\], but adapter_config.json implies \[4, 32\]"),
        ({"lora_alpha": "16"}, "lora_alpha must be a positive number"),
        ({"alpha_pattern": {"(": 1}}, "is no regular expression"),
        ({"layers_to_transform": 0}, "does not target model.layers.1.self_attn.q_proj"),
        ({"target_modules": ["q_proj", "o_proj"]}, "targets model.layers.0.self_attn.o_proj"),
    ],
)  # fmt: skip
def test_settings_that_would_change_the_result_are_refused(tmp_path, llama, changes, message):
    tiny.adapter(llama, "q_proj").save(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        LoRA.load(tmp_path, llama)


def test_tensors_that_have_no_place_are_refused(tmp_path, llama):
    tiny.adapter(llama, "q_proj").save(tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file(tensors | {TENSOR.replace("layers", "vision_tower"): tensors[TENSOR]}, path)
    assert len(LoRA.load(tmp_path, llama).weights) == 2
    for old, new, message in [
        (".1.", ".2.", "no 'model.layers.2.self_attn.q_proj' that an adapter can change"),
        ("lora_A", "lora_magnitude_vector", "has the tensor .*lora_magnitude_vector"),
        ("layers", "language_model.layers", "does not target model.language_model"),
    ]:
        save_file(tensors | {TENSOR.replace(old, new): tensors[TENSOR]}, path)
        with pytest.raises(ValueError, match=message):
            LoRA.load(tmp_path, llama)
    path.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="is a pickle"):
        LoRA.load(tmp_path, llama)


def test_bad_arguments_are_named(tmp_path, llama):
    with pytest.raises(ValueError, match=r"'lm_head' names nothing.* q_proj, k_proj"):
        LoRA.create(RNG, llama, targets=["q_proj", "lm_head"])
    with pytest.raises(ValueError, match="rank and alpha must be positive"):
        LoRA.create(RNG, llama, rank=0)
    with pytest.raises(ValueError, match=r"k_proj must have shape \[32, 3\], got \[16, 3\]"):
        jaxops.load(tiny.write(tmp_path, "llama3")).with_adapter(tiny.adapter(llama, "k_proj"))
    with pytest.raises(TypeError, match=r"give a LoRA to `model\.with_adapter`"):
        jaxops.load(tmp_path, lora=tiny.adapter(llama, "k_proj"))
    with pytest.raises(TypeError, match="cannot be merged or saved inside jit"):
        jax.eval_shape(lambda model: model.merge(), llama)
