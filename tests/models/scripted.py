"""A byte-level tokenizer, and a model whose reply is known because each token fixes the next."""

import itertools
import json

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from tests.models import tiny

BOS, END_OF_TEXT, END_OF_TURN, HEADER = range(256, 260)
SPECIAL = ["<|bos|>", "<|end|>", "<|eot|>", "<|header|>"]
VOCAB = 288
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|header|>{{ message.role }}:{{ message.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|header|>assistant:{% endif %}"
)
# No byte comes twice. It follows a colon, which ends the template.
REPLY = "[b]é{x} 日😀<s>.!"


def byte_tokenizer(merges=(), splitter=None):
    """Byte b is token b, and each text starts with BOS."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = itertools.count(256)
    alphabet = [chr(b if b in printable else next(stand_ins)) for b in range(256)]
    spellings = alphabet + SPECIAL + ["".join(pair) for pair in merges]
    vocab = {text: index for index, text in enumerate(spellings)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, list(merges)))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitter is None)
    tokenizer.pre_tokenizer = (
        pre_tokenizers.Sequence([splitter, to_bytes]) if splitter else to_bytes
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
    )
    return tokenizer


def write(folder, tokenizer=None, **tokenizer_config):
    """After ":" it writes REPLY and the second of its two end tokens. Other tokens repeat."""
    following = np.arange(VOCAB)
    for token, successor in itertools.pairwise([*f":{REPLY}".encode(), END_OF_TURN]):
        following[token] = successor
    identity = np.eye(VOCAB, dtype=np.float32)
    weights = {
        "model.embed_tokens.weight": identity,
        "lm_head.weight": identity[:, following].copy(),
        "model.norm.weight": np.ones(VOCAB, np.float32),
    }
    for name in ["input_layernorm", "post_attention_layernorm"]:
        weights[f"model.layers.0.{name}.weight"] = np.ones(VOCAB, np.float32)
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]:
        weights[f"model.layers.0.{name}_proj.weight"] = np.zeros((32, VOCAB), np.float32)
    for name in ["self_attn.o", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj.weight"] = np.zeros((VOCAB, 32), np.float32)
    sizes = {"vocab_size": VOCAB, "hidden_size": VOCAB, "intermediate_size": 32, "head_dim": 16}
    tiny.write(
        folder, "llama", weights=weights, num_hidden_layers=1, num_attention_heads=2, **sizes
    )

    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    files = {
        "generation_config.json": {"eos_token_id": [END_OF_TEXT, END_OF_TURN]},
        "tokenizer_config.json": {"bos_token": {"content": "<|bos|>"}, "chat_template": TEMPLATE}
        | tokenizer_config,
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder
