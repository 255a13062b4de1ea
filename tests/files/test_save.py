"""`jaxops.save`. tests/models/test_live_tuning.py has transformers load its folders."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxops
from jaxops._files import sampling
from jaxops._files.gguf import multipart
from jaxops._files.huggingface import writing
from jaxops._models.saving import save_gguf
from tests.devices.support import make_mesh
from tests.files import samples
from tests.files.samples import assert_same_model
from tests.models import scripted, tiny
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return jaxops.load(tiny.write(tmp_path_factory.mktemp("llama"), "llama"))


def saved(model, path, **settings):
    jaxops.save(model, path, **settings)
    return jaxops.load(path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if not path.is_dir()}


@pytest.mark.filterwarnings("ignore:config.json has no place for 2")  # Biases that GGUF lacks.
@pytest.mark.parametrize("name", samples.FAMILIES | samples.LATER_FAMILIES)
def test_each_is_written_as_the_converter_would_and_comes_back_as_a_folder(tmp_path, name):
    save_gguf(folder := samples.folder(tmp_path, name), tmp_path / "converted.gguf", "f32")
    model = saved(jaxops.load(folder), tmp_path / "model.gguf")
    jax.tree.map(assert_same_bits, model, jaxops.load(tmp_path / "converted.gguf"))
    assert_same_model(saved(model, tmp_path / "a" / "folder"), model)


@pytest.mark.parametrize(("name", "mix"), [("llama", "nvfp4"), ("hybrid-experts", "q5_0")])
def test_packed_matrices_keep_their_bytes_or_their_values(tmp_path, name, mix):
    folder = samples.wide(tmp_path, name, layers=1)
    model = jaxops.load(folder, quantize=mix)
    split = jaxops.load(folder, quantize=mix, mesh=make_mesh(model=2 if name != "llama" else 1))
    assert_same_model(saved(split, tmp_path / "model.gguf"), model)
    assert_same_model(saved(jaxops.load(folder), tmp_path / "model.gguf", quantize=mix), model)
    dense = jaxops.load(tmp_path / "model.gguf", quantize="f32")
    assert_same_model(saved(split, tmp_path / "dense"), dense)


def test_sixteen_bits_stay_so(tmp_path):
    weights = {key: x.astype(jnp.bfloat16) for key, x in tiny.tensors("gemma3").items()}
    jaxops.save(jaxops.load(tiny.write(tmp_path, "gemma3", weights=weights)), tmp_path)
    jax.tree.map(assert_same_bits, load_file(tmp_path / "model.safetensors"), weights)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


def test_the_tokenizer_the_template_and_the_ends_stay(tmp_path):
    folder = samples.with_tokenizer(tmp_path, "llama", eos_token_id=[scripted.END_OF_TURN, 7])
    (folder / "chat_template.jinja").write_text(scripted.TEMPLATE)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|bos|>"}')
    first = jaxops.load(folder)
    model = dataclasses.replace(
        first, config=dataclasses.replace(first.config, suppressed_tokens=(9,))
    )
    chat = [{"role": "user", "content": "the é"}]
    for name in "one", "two.gguf", "three.gguf", "four":
        model = saved(model, tmp_path / name)
        assert model.tokenizer.encode_chat(chat) == first.tokenizer.encode_chat(chat)
        assert set(model.config.end_tokens) == set(first.config.end_tokens)
        assert model.config.suppressed_tokens == (9,)


def test_an_earlier_model_goes_whole_and_other_files_stay(tmp_path, llama):
    folder = samples.with_tokenizer(tmp_path, "qwen2")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "part.safetensors"}}'
    )
    (folder / "README.md").write_text("kept")
    assert_same_model(saved(llama, folder), llama)
    names = {"README.md", "config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in folder.iterdir()} == names


def test_saving_in_place_keeps_what_a_model_does_not_hold(tmp_path):
    folder, file = scripted.write(tmp_path / "model"), tmp_path / "model.gguf"
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    (folder / "additional_chat_templates").mkdir()
    (other := folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    save_gguf(folder, file, "f32")
    for path in folder, file:
        saved(jaxops.load(path), path)
        assert sampling.suggested(path) == {"temperature": 0.5}
    assert other.read_text() == multipart.read(file).metadata["tokenizer.chat_template.tool_use"]


def test_no_part_of_something_larger_is_replaced(tmp_path, llama):
    with pytest.raises(ValueError, match="is the name of a part"):
        jaxops.save(llama, tmp_path / "a-00001-of-00002.gguf")
    weights = tiny.write(tmp_path, "llama") / "model.safetensors"
    save_file(load_file(weights) | {"vision_tower.weight": np.ones(2, "f")}, weights)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"such as 'vision_tower\.weight'"):
        jaxops.save(llama, weights.parent)
    with pytest.raises(FileExistsError, match="holds a model; save the adapter"):
        tiny.adapter(llama, "q_proj").save(weights.parent)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("other", "target"),
    [("a", "a"), ("a.gguf", "a.gguf"), ("a.gguf/b", "a.gguf")]
    + [(f"a/{name}", "a") for name in ("config.json", "tokenizer.json", "adapter_config.json")],
)
def test_nothing_else_is_replaced(tmp_path, llama, other, target):
    (tmp_path / other).parent.mkdir(exist_ok=True)
    (tmp_path / other).write_text("precious")
    with pytest.raises(FileExistsError):
        jaxops.save(llama, tmp_path / target)
    assert contents(tmp_path) == {tmp_path / other: b"precious"}


@pytest.mark.parametrize("failing", ["settings", "rename"])
def test_a_failure_leaves_what_was_there(tmp_path, llama, monkeypatch, failing):
    def fail(*_):
        raise OSError("the disk is full")

    def rename(source, target, works=Path.rename):
        return (
            fail()
            if source.match("new/config.json") or source.name == "new"
            else works(source, target)
        )

    before = contents(tiny.write(tmp_path, "qwen2"))
    monkeypatch.setattr(
        *{"settings": (writing, "settings", fail), "rename": (Path, "rename", rename)}[failing]
    )
    for path in tmp_path, tmp_path / "other":
        with pytest.raises(OSError, match="the disk is full"):
            jaxops.save(llama, path)
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 2


def test_what_a_format_cannot_say_is_refused(tmp_path, llama):
    model = dataclasses.replace(llama, config=dataclasses.replace(llama.config, logits_scaling=2.0))
    for name in "folder", "model.gguf":
        with pytest.raises(ValueError, match=r"cannot run .* with logits_scaling = 2\.0"):
            jaxops.save(model, tmp_path / name)
    with pytest.raises(ValueError, match=r"quantize needs a path that ends in \.gguf"):
        jaxops.save(llama, tmp_path, quantize="q8_0")
    assert not list(tmp_path.iterdir())


def test_divisors_that_no_formula_gives_are_listed(tmp_path):
    weights = {"rope_freqs.weight": np.float32([1, 3, 2, 5])}
    model = jaxops.load(samples.write(tmp_path / "model.gguf", weights=weights))
    assert_same_model(saved(model, tmp_path / "listed"), model)
    jaxops.save(jaxops.load(samples.write(tmp_path / "3.gguf", "llama3")), tmp_path)
    scaling = json.loads((tmp_path / "config.json").read_text())["rope_scaling"]
    assert scaling == tiny.CONFIGS["llama3"]["rope_scaling"]
