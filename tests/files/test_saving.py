import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._files import tensors
from jaxops._models import quant_mixes
from jaxops._models.huggingface.reader import read_config
from jaxops._models.saving import save_gguf
from tests.files import samples
from tests.files.samples import TYPES, assert_same_model, gguf
from tests.models import scripted, tiny
from tests.support import assert_same_bits


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "a modèl.gguf"


def stored(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", samples.FAMILIES)
@pytest.mark.filterwarnings("ignore:config.json has no place .*proj.bias")  # GGUF has none either.
def test_each_family_is_written_as_the_converter_would(tmp_path, path, name):
    save_gguf(samples.folder(tmp_path, name), path, "f32")
    expected = samples.tensors(name)
    if name == "mamba2":
        expected |= {f"blk.{i}.ssm_conv1d.bias": np.zeros(112, np.float32) for i in range(2)}
    found = stored(path)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key].data, values, rtol=1e-6, strict=True)
    theirs = samples.write(tmp_path / "theirs.gguf", name, weights=expected)
    assert_same_model(jaxops.load(path), jaxops.load(theirs))


@pytest.mark.filterwarnings("ignore:this file needs a recent llama.cpp")
@pytest.mark.parametrize("mix", ["q4_k_m", "nvfp4", "bf16"])
def test_quantising_while_loading_gives_the_model_of_the_written_file(tmp_path, path, mix):
    folder = samples.wide(tmp_path, "hybrid-experts")
    save_gguf(folder, path, mix)
    model = jaxops.load(folder, quantize=mix.upper())
    assert_same_model(jaxops.load(path), model)
    ours, exact = (tiny.block(x, 1, 0)["input"].matrices[0] for x in (model, jaxops.load(folder)))
    exact = np.asarray(exact)[: ours.shape[0]]
    if mix == "bf16":
        assert_same_bits(ours, exact.astype(jnp.bfloat16))
    else:  # Rounding is noise of a known size, with no drift.
        values = np.asarray(jaxops.dequantize(ours))
        assert np.linalg.norm(values - exact) < 0.1 * np.linalg.norm(exact)
        assert np.vdot(values, exact) == pytest.approx(np.vdot(exact, exact), rel=0.01)


@pytest.mark.parametrize("mix", ["f16", "bf16"])
def test_every_matrix_is_rounded_to_the_nearest_half_float(tmp_path, path, mix):
    save_gguf(samples.folder(tmp_path, "llama"), path, mix)
    found = stored(path)
    for name, values in samples.tensors("llama").items():
        kind = TYPES[mix.upper()] if values.ndim > 1 else TYPES.F32
        assert_same_bits(found[name].data, gguf.quantize(values, kind))


def kinds(tmp_path, mix, leaf, name="llama", **changes):
    folder = samples.folder(tmp_path, name, hidden_size=256, intermediate_size=512, **changes)
    plan = quant_mixes.plan(quant_mixes.find(mix), read_config(folder))
    return [choice.kind for name, choice in plan.items() if name.endswith(f"{leaf}.weight")]


@pytest.mark.parametrize("leaf", ["attn_v", "ffn_down"])
def test_q4_k_m_favours_the_ends_and_every_third_layer(tmp_path, leaf):
    favoured = [0, 1, 4, 7, 10, 13, 14, 15]
    expected = ["q6_k" if layer in favoured else "q4_k" for layer in range(16)]
    assert kinds(tmp_path, "Q4_K", leaf, num_hidden_layers=16) == expected


def test_the_head_gets_more_bits_and_a_router_is_left_alone(tmp_path):
    assert kinds(tmp_path, "q2_k", "token_embd") == ["q2_k"]
    assert kinds(tmp_path, "q2_k", "output")[-1] == "q6_k"
    assert kinds(tmp_path, "q2_k", "token_embd", tie_word_embeddings=True) == ["q6_k"]
    for leaf in ("ffn_gate_inp", "ssm_conv1d", "ssm_norm"):
        assert kinds(tmp_path, "q2_k", leaf, "hybrid-experts") == []


@pytest.mark.parametrize(
    ("mix", "fallback"),
    [
        ("q2_k", "Q4_0"),
        ("q3_k_s", "Q4_0"),
        ("q4_k_m", "Q5_0"),
        ("q5_k_s", "Q5_1"),
        ("q6_k", "Q8_0"),
    ],
)
def test_short_rows_fall_back_and_get_ggmls_bytes(tmp_path, path, mix, fallback):
    save_gguf(samples.folder(tmp_path, "llama"), path, mix)
    for name, kind in {"blk.0.attn_k.weight": fallback, "output.weight": "Q8_0"}.items():
        expected = gguf.quantize(samples.tensors("llama")[name], TYPES[kind])
        assert stored(path)[name].tensor_type == TYPES[kind]
        assert_same_bits(stored(path)[name].data, expected)


def test_a_gguf_file_keeps_its_metadata_and_a_second_rounding_is_warned_of(tmp_path, path):
    keys = samples.byte_vocabulary() | {"general.license": "mit", "general.tags": ["a", "é"]}
    original = samples.write(tmp_path / "original.gguf", "llama3", keys)
    save_gguf(original, path, "q8_0")
    with pytest.warns(UserWarning, match="quantised already"):
        save_gguf(path, tmp_path / "twice.gguf", "q4_0")
    old, new = (gguf.GGUFReader(x).fields for x in (original, tmp_path / "twice.gguf"))
    for key in old.keys() - {"GGUF.kv_count"}:
        assert (new[key].types, new[key].contents()) == (old[key].types, old[key].contents())
    assert new["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    once, twice = (stored(x)["blk.0.attn_q.weight"].data for x in (path, tmp_path / "twice.gguf"))
    assert_same_bits(twice, gguf.quantize(gguf.dequantize(once, TYPES.Q8_0), TYPES.Q4_0))


def test_a_written_model_chats_and_stops_at_its_second_end_token(tmp_path, path):
    save_gguf(scripted.write(tmp_path / "model"), path, "q8_0")
    completion = jaxops.generate(jaxops.load(path), "hi", chat=True)
    assert (completion.text, completion.finish_reason) == (scripted.REPLY, "stop")


def test_sampling_defaults_and_every_template_are_written(tmp_path, path):
    default = "\n{{ turn_token }}{{ messages[0].content }}"
    listed = [{"name": "default", "template": default}, {"name": "rag", "template": "documents"}]
    folder = scripted.write(tmp_path / "model", chat_template=listed, turn_token="<|header|>")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 20, "min_p": 0}')
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    save_gguf(folder, path, "f32")
    expected = {
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "general.sampling.min_p": 0,
        "tokenizer.chat_templates": ["rag", "tool_use"],
        "tokenizer.chat_template.rag": "documents",
        "tokenizer.chat_template.tool_use": "tools",
    }
    fields = gguf.GGUFReader(path).fields
    assert {key: fields[key].contents() for key in expected} == expected
    chat = jaxops.load(path).tokenizer.encode_chat([{"role": "user", "content": "a"}])
    assert chat[-3:] == [ord("\n"), scripted.HEADER, ord("a")]


@pytest.mark.parametrize("name", ["mistral", "ministral", "qwen2"])
def test_a_window_is_kept_and_limits_the_context_for_llama_cpp(tmp_path, path, name):
    folder = tiny.write(tmp_path / "model", name)
    with pytest.warns(UserWarning, match="no sliding window"):
        save_gguf(folder, path, "f32")
    model = jaxops.load(path)
    assert model.config.context_size == tiny.CONFIGS[name]["sliding_window"]
    assert_same_model(model, jaxops.load(folder))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mamba2", {}, "time_step_limit"),
        ("hybrid-rope", {}, "biases on Mamba's"),
        ("hybrid-experts-rope", {"position_embedding_type": "nope"}, "neither Mamba layers nor"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_not_written(tmp_path, path, name, changes, message):
    with pytest.raises(ValueError, match=message):
        save_gguf(tiny.write(tmp_path / "model", name, **changes), path, "f32")
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e9])
def test_a_weight_that_blocks_would_hide_is_refused(tmp_path, value):
    weights = tiny.tensors("llama")
    weights["model.layers.1.mlp.up_proj.weight"][5, 7] = value
    with pytest.raises(ValueError, match=r"blk\.1\.ffn_up\.weight holds .* cannot become Q8_0"):
        jaxops.load(tiny.write(tmp_path, "llama", weights=weights), quantize="q8_0")


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("before", [{}, {"a modèl.gguf": b"an earlier file"}])
def test_an_interrupted_write_changes_nothing(tmp_path, path, error, before):
    def interrupt(fraction):
        if fraction > 0.5:
            raise error

    for data in before.values():
        path.write_bytes(data)
    with pytest.raises(error):
        save_gguf(samples.folder(tmp_path, "llama"), path, "f32", interrupt)
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize("exists", [False, True])
def test_the_target_of_a_link_is_written(tmp_path, path, exists):
    if exists:
        path.write_bytes(b"an earlier file")
    (link := tmp_path / "link.gguf").symlink_to(path.relative_to(tmp_path))
    save_gguf(samples.folder(tmp_path, "llama"), link, "f32")
    assert link.is_symlink() and stored(path).keys() == samples.tensors("llama").keys()


def test_a_private_file_stays_private(tmp_path, path):
    path.touch(mode=0o600)
    save_gguf(samples.folder(tmp_path, "llama"), path, "f32")
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_model_itself_is_not_overwritten(path):
    data = samples.write(path).read_bytes()
    with pytest.raises(ValueError, match="is the model itself"):
        save_gguf(path, path, "q8_0")
    (link := path.with_name("link.gguf")).symlink_to(path)
    with pytest.raises(ValueError, match="is the model itself"):
        save_gguf(path, link, "q8_0")
    assert path.read_bytes() == data


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_no_file_of_a_folder_is_overwritten(tmp_path, name):
    folder = samples.folder(tmp_path, "hybrid-experts")
    data = (folder / name).read_bytes()
    with pytest.raises(ValueError, match="is the model itself"):
        save_gguf(folder, folder / name, "q8_0")
    assert (folder / name).read_bytes() == data


def test_no_more_than_a_chunk_is_ever_unpacked(tmp_path, monkeypatch):
    def read_rows(path, offset, first, out):
        sizes.append(out.size)
        original(path, offset, first, out)

    sizes, original = [], tensors.read_rows
    monkeypatch.setattr(tensors, "_CHUNK_VALUES", 16 * 32)
    monkeypatch.setattr(tensors, "read_rows", read_rows)
    model = jaxops.load(samples.folder(tmp_path, "hybrid-experts"), quantize="q8_0")
    assert max(sizes) == 16 * 32 * 4 < max(x.size for x in jax.tree.leaves(model))
