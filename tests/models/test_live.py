"""Comparisons with transformers as it runs, some of them on real weights."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from bench.models.granite import H_350M
from tests.models import record, tiny
from tests.support import assert_close

pytestmark = pytest.mark.live

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "List five rivers of Europe, and a city on each.",
    "What is 17 times 23? Show your work.",
    "Translate « où est la gare ? » and 日本語 into English.",
]


def float32_logits(model, tokens):
    return model([tokens], model.init_cache(1, 512, dtype=jnp.float32))[0][0]


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_the_recording_is_what_transformers_gives(tmp_path, name):
    shapes, logits = record.run(tmp_path, name)
    assert shapes == {tensor: x.shape for tensor, x in tiny.tensors(name).items()}
    assert_close(logits, tiny.logits(name), 1e-5)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_what_transformers_5_saves_in_shards_loads(tmp_path, name):
    theirs = record.transformers_model(tiny.write(tmp_path / "old", name))
    theirs.save_pretrained(tmp_path / "new", save_original_format=False, max_shard_size="40KB")
    logits = float32_logits(jaxops.load(tmp_path / "new"), tiny.TOKENS)
    assert_close(logits, tiny.logits(name), 1e-4)


def test_smollm2_in_float32_gives_the_same_logits_and_greedy_tokens(tmp_path):
    import torch
    import transformers

    theirs = record.transformers_model(SMOL)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    theirs.save_pretrained(tmp_path)
    their_tokenizer.save_pretrained(tmp_path)
    ours = jaxops.load(tmp_path)
    settings = {"max_new_tokens": 64, "ignore_eos": True, "cache_dtype": jnp.float32}
    completions = jaxops.generate(ours, PROMPTS, chat=True, **settings)

    for prompt, completion in zip(PROMPTS, completions, strict=True):
        messages = [{"role": "user", "content": prompt}]
        tokens = their_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        tokens = tokens["input_ids"]
        assert ours.tokenizer.encode_chat(messages) == tokens
        whole = theirs.generate(
            torch.tensor([tokens]), max_new_tokens=64, min_new_tokens=64, do_sample=False
        )[0].tolist()
        assert completion.tokens == whole[len(tokens) :]
        assert completion.text == their_tokenizer.decode(
            completion.tokens, skip_special_tokens=True
        )
        expected = record.transformers_logits(theirs, whole[:80])
        np.testing.assert_allclose(float32_logits(ours, whole[:80]), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_0"])
def test_a_model_from_the_hub_answers(quantize):
    model = jaxops.load(SMOL, quantize=quantize)
    completion = jaxops.generate(model, "What is the capital of France?", chat=True)
    assert "Paris" in completion.text


def test_a_hybrid_of_the_size_of_h_350m_matches(tmp_path):
    import torch

    torch.manual_seed(0)
    theirs = record.stock_model(tmp_path, H_350M)
    for name, weight in theirs.named_parameters():
        if weight.ndim == 1 or "conv1d" in name:
            weight.copy_(torch.from_numpy(tiny.draw(name, tuple(weight.shape))))
    theirs.save_pretrained(tmp_path)
    tokens = np.random.default_rng(0).integers(H_350M["vocab_size"], size=274)
    expected = record.transformers_logits(theirs, tokens)
    del theirs

    ours = jaxops.load(tmp_path)
    cache, parts = ours.init_cache(1, 512, dtype=jnp.float32), []
    for part in np.split(tokens, range(270, 274)):  # More than one chunk, then single steps.
        logits, cache = ours(part[None], cache)
        parts.append(np.asarray(logits[0]))
    assert_close(np.concatenate(parts), expected, 1e-4)
