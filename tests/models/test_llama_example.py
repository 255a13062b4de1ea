"""The Llama of docs/llama.md computes what the runner does."""

import re
import types

import jax
import numpy as np
import pytest

import jaxops
from tests.models import tiny
from tests.support import assert_close


@pytest.fixture
def example(pytestconfig):
    page = (pytestconfig.rootpath / "docs/llama.md").read_text("utf-8")
    namespace = {"__name__": __name__}
    exec(re.search(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1], namespace)
    return types.SimpleNamespace(**namespace)


def assert_like_the_runner(example, folder, prompt, tolerance):
    model, runner = example.load(folder), jaxops.load(folder, quantize="q8_0")
    reply = example.generate(model, prompt, 4, jax.random.key(0))
    expected, _ = jax.jit(type(runner).__call__)(runner, np.concatenate([prompt, reply], axis=1))
    expected = np.asarray(expected)[:, prompt.shape[1] - 1 :]
    np.testing.assert_array_equal(reply, expected[:, :-1].argmax(-1))

    caches = example.empty_caches(model, 1, 32)
    for i, tokens in enumerate([prompt, *np.split(reply, 4, axis=1)]):
        logits, caches = example.read(model, tokens, caches)
        assert_close(logits, expected[:, i], tolerance)


@pytest.mark.usefixtures("quick_compiles")
def test_a_tiny_model(example, tmp_path):
    assert_like_the_runner(example, tiny.write(tmp_path, "llama"), tiny.TOKENS[None, :9], 1e-3)


@pytest.mark.live
def test_smollm2(example):
    from huggingface_hub import snapshot_download

    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"])
    prompt = np.array([[504, 3575, 282, 4649, 314]])  # "The capital of France is"
    assert_like_the_runner(example, folder, prompt, 1e-3)
