"""Comparisons with llama.cpp, whose tools must be on PATH."""

import json
import re
import subprocess

import pytest

import jaxops
from jaxops._models import perplexity, quant_mixes
from jaxops._models.huggingface.reader import read_config
from jaxops._models.saving import save_gguf
from tests.files import samples, test_token_rules, vocabularies
from tests.files.samples import gguf
from tests.files.vocabularies import AWKWARD, PROSE
from tests.models import record, scripted, tiny
from tests.models.test_live import SMOL

pytestmark = pytest.mark.live

SHORT = PROSE[:600] + "<|eot|>"


def llama(tool, *arguments):
    command = [f"llama-{tool}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def text_file(model, text):
    path = model.with_suffix(".txt")
    path.write_bytes(text.encode())
    return path


def their_perplexity(path, text, size):
    flags = ["-c", size, "-b", size, "-t", 1, "--no-warmup"]
    for _ in range(60):  # On a busy machine its logging thread often loses the last lines.
        done = llama("perplexity", "-m", path, "-f", text_file(path, text), *flags)
        if found := re.search(r"PPL = (\S+)", done.stderr + done.stdout):
            return float(found[1])
    raise AssertionError(done.stderr[-2000:])


def their_tokens(path, text):
    flags = ["--ids", "--no-escape", "--log-disable"]
    return json.loads(llama("tokenize", "-m", path, "-f", text_file(path, text), *flags).stdout)


def assert_same_perplexity(path, tolerance, source=None, text=SHORT, size=64):
    ours = perplexity.measure(jaxops.load(source or path), text, context_size=size).perplexity
    assert ours == pytest.approx(their_perplexity(path, text, size), rel=tolerance)
    return ours


# The others have every trait of the three that are left out.
@pytest.mark.parametrize("name", sorted(samples.FAMILIES.keys() - {"llama", "mistral", "hybrid"}))
def test_llama_cpp_runs_each_family_as_jaxops_runs_its_safetensors(tmp_path, name):
    folder = samples.with_tokenizer(tmp_path, name)
    save_gguf(folder, tmp_path / "model.gguf", "f32")
    assert_same_perplexity(tmp_path / "model.gguf", 1e-3, source=folder)


@pytest.mark.parametrize("name", samples.LATER_FAMILIES)
def test_each_later_family_goes_to_llama_cpp_and_back(tmp_path, name, quick_compiles):
    folder, ours, theirs = (
        samples.with_tokenizer(tmp_path, name),
        tmp_path / "a.gguf",
        tmp_path / "b.gguf",
    )
    save_gguf(folder, ours, "f32")
    assert_same_perplexity(ours, 1e-3, source=folder)
    llama("quantize", ours, theirs, "Q8_0", 1)
    samples.assert_same_model(jaxops.load(theirs), jaxops.load(folder, quantize="q8_0"))


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    save_gguf(samples.wide(folder, "llama"), folder / "f16.gguf", "f16")
    text = text_file(folder / "f16.gguf", SHORT)
    flags = ["-c", 64, "-t", 1, "-o", folder / "imatrix.gguf"]
    llama("imatrix", "-m", folder / "f16.gguf", "-f", text, *flags)
    return folder / "f16.gguf"


@pytest.mark.parametrize(
    "mix", ["Q2_K", "Q3_K_S", "Q4_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS", "IQ2_XXS", "IQ2_XS"]
)
def test_jaxops_runs_each_k_and_iq_format_that_llama_cpp_writes(tmp_path, wide_llama, mix):
    path, importance = tmp_path / "model.gguf", wide_llama.with_name("imatrix.gguf")
    llama("quantize", "--imatrix", importance, wide_llama, path, mix, 1)
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert re.sub("(?<=K)_[SM]$", "", mix) in kinds
    assert_same_perplexity(path, 0.01)


@pytest.mark.parametrize(
    ("name", "mix"),
    [("llama", "nvfp4"), *(("hybrid-experts", mix) for mix in ("q4_k_m", "mxfp4_moe"))],
)
def test_llama_cpp_runs_the_quantised_files_that_jaxops_writes(tmp_path, name, mix):
    save_gguf(samples.wide(tmp_path, name), tmp_path / "model.gguf", mix)
    assert_same_perplexity(tmp_path / "model.gguf", 0.01)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("hybrid-experts", {"num_local_experts": 2}),
        ("hybrid-experts", {"num_local_experts": 8}),
    ],
)
def test_the_mixes_are_those_of_llama_quantize(tmp_path, name, changes):
    folder = samples.wide(tmp_path, name, layers=16, **changes)
    # It has no mix for the last two.
    assert_same_mixes(folder, quant_mixes.MIXES.keys() - {"f32", "mxfp4", "nvfp4"})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3.5-experts", {"linear_num_value_heads": 8}),
        ("gemma4", {"layer_types": ["sliding_attention", "full_attention"] * 8}),
        ("nemotron", {"hybrid_override_pattern": "M-*-" * 4, "mamba_head_dim": 64}),
    ],
)
def test_so_are_those_of_the_later_families(tmp_path, name, changes):
    sizes = "hidden_size intermediate_size moe_intermediate_size shared_expert_intermediate_size"
    wide = dict.fromkeys(sizes.split(), 256) | {"num_hidden_layers": 16, "head_dim": 64}
    record.stock_model(tmp_path, tiny.CONFIGS[name] | wide | changes).save_pretrained(tmp_path)
    assert_same_mixes(tmp_path, ["q2_k", "q3_k_m", "q4_k_s", "q4_k_m"])


def assert_same_mixes(folder, mixes):
    save_gguf(folder, path := folder / "model.gguf", "f32")
    for mix in mixes:
        log = llama("quantize", "--dry-run", path, mix).stderr
        theirs = dict(re.findall(r"\] (\S+) +- \[.*-> .*\((\w+)\)", log.lower()))
        ours = quant_mixes.plan(quant_mixes.find(mix), read_config(folder))
        assert {name: choice.kind for name, choice in ours.items()} == theirs, mix


@pytest.mark.parametrize("kind", vocabularies.KINDS)
def test_each_kind_of_tokenizer_gives_llama_cpps_tokens(tmp_path, kind):
    path, text = tmp_path / "model.gguf", AWKWARD + PROSE[:3000]
    if kind in ("tekken", "gpt-4o"):  # Release b9222 cuts words at their marks, unlike the models.
        text = text.replace(vocabularies.MARKED, "")
    save_gguf(vocabularies.folder(tmp_path, vocabularies.tokenizer(kind)), path, "f32")
    assert jaxops.load(path).tokenizer.encode(text) == their_tokens(path, text)


def test_llama_cpp_ends_at_the_tokens_that_jaxops_does(tmp_path):
    generation = {"eos_token_id": [10, 11, 12, 13]}
    folder = test_token_rules.folder(tmp_path, generation, ["<|im_end|>", "<|file_sep|>"])
    path = test_token_rules.as_gguf(folder)
    log = llama("tokenize", "-m", path, "-p", "a").stderr
    theirs = {int(index) for index in re.findall(r"EOG token += (\d+)", log)}
    # Older releases do not know this one's spelling.
    assert theirs | {scripted.END_OF_TURN} == set(jaxops.load(folder).config.end_tokens)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    path = tmp_path_factory.mktemp("smol") / "f16.gguf"
    save_gguf(SMOL, path, "f16")
    return path


def test_smollm2_from_llama_quantize_tokenises_and_scores_alike(tmp_path, smol):
    path, text = tmp_path / "model.gguf", f"<|im_start|>{AWKWARD}{PROSE}"
    llama("quantize", smol, path, "Q4_K_M", 1)
    assert jaxops.load(path).tokenizer.encode(text) == their_tokens(path, text)
    assert assert_same_perplexity(path, 0.01, text=PROSE[:8000], size=512) < 30


def test_an_int8_cache_raises_smollm2s_perplexity_by_under_one_percent(smol):
    model = jaxops.load(smol)
    usual, int8 = (
        perplexity.measure(model, PROSE, max_chunks=2, cache_dtype=dtype).perplexity
        for dtype in ("float16", "int8")
    )
    assert usual != int8 < 1.01 * usual
