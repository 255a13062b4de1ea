"""Comparisons with transformers as it runs, some of them on real weights."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from bench.models import granite
from tests.models import record, tiny
from tests.support import assert_close

pytestmark = [pytest.mark.live, pytest.mark.usefixtures("one_torch_thread")]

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
        # If each token is the best after those before it, greedy decoding writes them all.
        whole = tokens + completion.tokens
        expected = record.transformers_logits(theirs, whole)
        allowed = np.where(
            np.isin(np.arange(expected.shape[1]), ours.config.end_tokens), -np.inf, 0
        )
        assert len(completion.tokens) == 64
        assert completion.tokens == (expected + allowed)[len(tokens) - 1 : -1].argmax(1).tolist()
        assert completion.text == their_tokenizer.decode(
            completion.tokens, skip_special_tokens=True
        )
        np.testing.assert_allclose(
            float32_logits(ours, whole[:80]), expected[:80], rtol=0, atol=1e-3
        )


@pytest.mark.parametrize(("quantize", "cache_dtype"), [(None, None), ("q4_0", "q8_0")])
def test_a_model_from_the_hub_answers(quantize, cache_dtype):
    model = jaxops.load(SMOL, quantize=quantize)
    settings = {"chat": True, "max_new_tokens": 16, "cache_dtype": cache_dtype}
    completion = jaxops.generate(model, "What is the capital of France?", **settings)
    assert "Paris" in completion.text


def test_guidance_and_the_repetition_penalty_match(tmp_path):
    import torch

    folder = tiny.write(tmp_path, "llama", eos_token_id=None)
    prompt, negative = tiny.TOKENS[:9].tolist(), [7, 3]
    theirs, ours = record.transformers_model(folder), jaxops.load(folder)
    for given in negative, None:
        settings = {"max_new_tokens": 24, "guidance_scale": 2.5, "repetition_penalty": 1.3}
        their_negative = given and torch.tensor([given])
        whole = theirs.generate(
            torch.tensor([prompt]), negative_prompt_ids=their_negative, **settings
        )
        completion = jaxops.generate(
            ours, prompt, negative_prompt=given, cache_dtype="f32", **settings
        )
        assert prompt + completion.tokens == whole[0].tolist()


def test_smollm2_360m_answers_the_same_with_each_draft():
    model = jaxops.load(SMOL.replace("135M", "360M"))
    prompt = "Repeat exactly: The quick brown fox jumps over the lazy dog near the old river bank."
    settings = {"chat": True, "max_new_tokens": 18, "draft_tokens": 3}
    expected = jaxops.generate(model, prompt, **settings).text
    assert "jumps over the lazy dog" in expected
    for draft in "ngram", jaxops.load(SMOL):
        completion = jaxops.generate(model, prompt, draft=draft, **settings)
        assert completion.text == expected and completion.stats["accepted"] >= 8


def test_a_hybrid_of_the_size_of_h_350m_matches(tmp_path):
    folder = tmp_path / "model"
    granite.write(folder, granite.H_350M, np.float32)
    tokens = np.random.default_rng(0).integers(granite.H_350M["vocab_size"], size=274)
    expected = record.transformers_logits(record.transformers_model(folder), tokens)

    ours = jaxops.load(folder)
    cache, parts = ours.init_cache(1, 512, dtype=jnp.float32), []
    for part in np.split(tokens, range(270, 274)):  # More than one chunk, then single steps.
        logits, cache = ours(part[None], cache)
        parts.append(np.asarray(logits[0]))
    assert_close(np.concatenate(parts), expected, 1e-4)
