"""Small tokenizers of each kind that GGUF can hold, trained on text that comes with Python."""

import functools
import json
from pydoc_data.topics import topics

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.files import samples
from tests.models import tiny

PROSE = " ".join(topics["execmodel"].split())
MARKED = "नमस्ते"  # It has combining marks.
AWKWARD = (
    "  Hello,world! It's 2023; I'LL pay $1234567.89...\r\n\r\n\tdef fooBar(x_1):/\n      return"
    "   'é' ß Привет 日本語のテスト 🦙🧑‍🚀 ½ ٣٤\n\n\n                    a.\n/b <|end|> <think>x  "
) + MARKED
VOCAB = 800
_GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By llama.cpp's name, as the models' own files spell them.
KINDS = {
    "gpt-2": None,
    "smollm": None,
    "dbrx": _GPT4,
    "llama-bpe": _GPT4,
    "qwen2": _GPT4.replace("{1,3}", ""),
    "qwen35": _GPT4.replace("{1,3}", "")
    .replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    .replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),
    "tekken": _TEKKEN,
    "gpt-4o": _TEKKEN.replace(r"|\p{N}|", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|"),
    "sentencepiece": None,
    "gemma4": None,
}


def _train(tokenizer, **settings):
    trainer = trainers.BpeTrainer(vocab_size=VOCAB - 9, show_progress=False, **settings)
    tokenizer.train_from_iterator([*PROSE[:2000].split(". "), *[AWKWARD] * 20], trainer)
    return json.loads(tokenizer.to_str())["model"]


@functools.cache
def _byte_level_model():
    """Trained on uncut text, so that a wrong cut changes the tokens."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _train(tokenizer, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def _bpe(model, **settings):
    merges = [tuple(pair) for pair in model["merges"]]
    return tokenizers.Tokenizer(models.BPE(model["vocab"], merges, **settings))


def _byte_level(kind):
    tokenizer = _bpe(_byte_level_model(), ignore_merges=kind in ("llama-bpe", "tekken"))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
    if KINDS[kind]:
        steps.append(pre_tokenizers.Split(Regex(KINDS[kind]), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not KINDS[kind]))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps),
        decoders.ByteLevel(),
    )
    return tokenizer


def _sentencepiece():
    """Laid out like Llama 2's. Rare characters fall back to bytes."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = _train(learner, special_tokens=reserved, limit_alphabet=40)
    tokenizer = _bpe(model, byte_fallback=True, unk_token="<unk>")
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def _gemma4():
    """No space before a text, and no token that joins a newline to anything else."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.normalizer = normalizers.Replace(" ", "▁")
    learner.pre_tokenizer = pre_tokenizers.Split("\n", "contiguous")
    markers = "<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|>"
    markers = [*markers.split(), '<|"|>']
    reserved = [*markers, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = _bpe(_train(learner, special_tokens=reserved), byte_fallback=True)
    tokenizer.normalizer = learner.normalizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(markers)
    return tokenizer


def tokenizer(kind):
    others = {"sentencepiece": _sentencepiece, "gemma4": _gemma4}
    result = others[kind]() if kind in others else _byte_level(kind)
    result.add_special_tokens(["<s>", "<|end|>"])
    result.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if kind in ("sentencepiece", "gemma4", "llama-bpe"):
        result.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", result.token_to_id("<s>"))]
        )
    return result


def folder(path, engine):
    weights = tiny.tensors("granite") | {"model.embed_tokens.weight": tiny.draw("", (VOCAB, 32))}
    result = samples.folder(path, "granite", weights=weights, vocab_size=VOCAB)
    engine.save(str(result / "tokenizer.json"))
    return result
