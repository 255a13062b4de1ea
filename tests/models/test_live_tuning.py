"""Gradients, adapters and saved folders, against transformers and PEFT as they run."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxops
from tests.files import samples
from tests.models import record, scripted, tiny
from tests.support import assert_close, assert_same_bits
from tests.test_docs import examples

pytestmark = [pytest.mark.live, pytest.mark.usefixtures("one_torch_thread")]

# Gemma's embedding of padding, id 0, gets no gradient in transformers.
TOKENS = 1 + np.stack([tiny.TOKENS, tiny.TOKENS[::-1]]) % (tiny.VOCAB - 1)
SEGMENTS = np.array([[4] * 17 + [2] * 2, [1] * 19])
LENGTHS = np.array([19, 18])


def peft_model(folder, adapter):
    import peft

    return peft.PeftModel.from_pretrained(record.transformers_model(folder), adapter)


def loss_of_each_segment(model):
    import torch

    total = 0
    for tokens in map(torch.tensor, (TOKENS[0, :17], TOKENS[0, 17:], TOKENS[1, :18])):
        logprobs = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        total += logprobs.gather(1, tokens[1:, None]).sum() + (logprobs.exp() * logprobs).sum()
    return total


@pytest.mark.parametrize("name", ["qwen3.5", "hybrid"])
def test_gradients_of_packed_rows_match(tmp_path, name):
    """The model's own leaves and the adapter's. Saving them puts both in transformers' terms."""

    def loss(model):
        rows = {"lengths": LENGTHS, "segment_ids": SEGMENTS, "max_segments": 2}
        logprobs, entropies = model.token_logprobs(TOKENS, return_entropy=True, **rows)
        return logprobs.sum() - entropies.sum()

    model = jaxops.load(folder := tiny.write(tmp_path / "model", name))
    (lora := tiny.adapter(model)).save(tmp_path / "adapter")
    value, gradient = jax.jit(jax.value_and_grad(loss))(model.with_adapter(lora))
    gradient.adapters[0].save(tmp_path / "of adapter")
    jaxops.save(dataclasses.replace(gradient, adapters=()), tmp_path / "of model")

    theirs = peft_model(folder, tmp_path / "adapter").requires_grad_()
    (expected := loss_of_each_segment(theirs)).backward()
    assert value == pytest.approx(expected.item(), rel=1e-4)
    ours = dict(peft_model(tmp_path / "of model", tmp_path / "of adapter").named_parameters())
    largest = max(x.grad.abs().max().item() for x in theirs.parameters())
    for key, x in theirs.named_parameters():
        # A key's bias moves no softmax, and so has only rounding errors.
        allowed = 1e-3 * x.grad.abs().max().item() + 1e-6 * largest
        np.testing.assert_allclose(ours[key], x.grad, rtol=0, atol=allowed, err_msg=key)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_merged_folder_gives_the_logits_of_peft(tmp_path, name):
    model = jaxops.load(folder := tiny.write(tmp_path / "model", name))
    (lora := tiny.adapter(model)).save(tmp_path / "ours")
    theirs = peft_model(folder, tmp_path / "ours")
    expected = record.transformers_logits(theirs, tiny.TOKENS)
    assert np.abs(expected - tiny.logits(name)).max() > 0.01 * np.abs(expected).max()

    theirs.save_pretrained(tmp_path / "theirs")
    jax.tree.map(assert_same_bits, jaxops.LoRA.load(tmp_path / "theirs", model), lora)
    jaxops.save(model.with_adapter(lora), tmp_path / "merged")
    merged = record.transformers_model(tmp_path / "merged")
    assert_close(record.transformers_logits(merged, tiny.TOKENS), expected, 1e-4)


def test_an_adapter_of_peft_applies_to_a_gguf_file(tmp_path):
    """That has the rows of queries and keys in another order."""
    import peft

    settings = peft.LoraConfig(
        r=4,
        use_rslora=True,
        target_modules=r".*\.(q|k|up|down)_proj",
        exclude_modules=["1.mlp.up_proj"],
        rank_pattern={"k_proj": 2},
        alpha_pattern={r"^model\.layers\.0\..*": 3},
        init_lora_weights=False,
    )
    theirs = record.transformers_model(samples.folder(tmp_path, "llama3"))
    (theirs := peft.get_peft_model(theirs, settings).requires_grad_(False)).save_pretrained(
        tmp_path
    )
    expected = record.transformers_logits(theirs, tiny.TOKENS)
    ours = jaxops.load(samples.write(tmp_path / "model.gguf", "llama3"), lora=tmp_path)
    assert_close(
        ours(tiny.TOKENS[None], ours.init_cache(1, 32, dtype="float32"))[0][0], expected, 1e-4
    )

    ours.adapters[0].save(tmp_path / "again")
    again = peft_model(tmp_path / "llama3", tmp_path / "again")
    assert_same_bits(record.transformers_logits(again, tiny.TOKENS), expected)


def test_transformers_takes_the_tokenizer_and_the_ends_of_a_gguf_file(tmp_path):
    import transformers

    jaxops.save(jaxops.load(samples.with_tokenizer(tmp_path, "qwen2")), tmp_path / "bare.gguf")
    model = jaxops.load(tmp_path / "bare.gguf")
    named, ends = (("bos_token", "<|bos|>"),), (scripted.END_OF_TURN, scripted.END_OF_TEXT)
    tokenizer = dataclasses.replace(model.tokenizer, template="chatml", named_tokens=named)
    config = dataclasses.replace(model.config, end_tokens=ends)
    jaxops.save(dataclasses.replace(model, tokenizer=tokenizer, config=config), tmp_path / "new")

    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "new")
    chat = [{"role": "user", "content": "the 12 thé"}]
    assert theirs(chat[0]["content"])["input_ids"] == tokenizer.encode(chat[0]["content"])
    prompt = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert prompt == tokenizer.encode_chat(chat)
    assert record.transformers_model(tmp_path / "new").generation_config.eos_token_id == list(ends)


def test_the_documented_example_writes_an_adapter_that_peft_loads(
    pytestconfig, tmp_path, monkeypatch
):
    code, names = examples(pytestconfig.rootpath / "docs/fine-tuning.md"), {}
    assert len(code.splitlines()) < 60
    monkeypatch.chdir(tmp_path)
    exec(compile(code, "docs/fine-tuning.md", "exec"), names)

    jaxops.save(names["model"], "values")
    tokens, tuned = names["tokens"][0], names["tuned"]
    expected = record.transformers_logits(peft_model("values", "quillon"), tokens)
    with jaxops.options(implementation="xla"):
        exact = tuned(tokens[None], tuned.init_cache(1, 48, dtype="float32"))[0][0]
    np.testing.assert_allclose(exact, expected, rtol=0, atol=1e-3)
    # The reply's tokens are the likeliest there too, as they are on the kernels.
    reply = np.flatnonzero(names["is_reply"][0])
    np.testing.assert_array_equal(expected[reply - 1].argmax(1), tokens[reply])
