"""What a folder says about prompting and sampling, beyond its tokenizer, in GGUF's terms."""

import json
import re
from pathlib import Path

import numpy as np

from jaxops._files.fields import Fields, read_text
from jaxops._files.gguf import container
from jaxops._files.gguf.container import Value
from jaxops._files.huggingface import layout
from jaxops._files.huggingface.tokenizer import listed_templates
from jaxops._text.tokenizer import Tokenizer

_TEMPLATE = "tokenizer.chat_template"
# llama.cpp takes these as its defaults.
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def describe(folder: Path | None, tokenizer: Tokenizer | None) -> dict[str, Value]:
    """With no folder, only the tokenizer's own template."""
    keys = _templates(_named(folder) if folder else {}, tokenizer) if tokenizer else {}
    if folder is None:
        return keys
    return _sampling(Fields.read(folder / "generation_config.json", optional=True)) | keys


def kept_from(earlier: Path, new: dict[str, Value]) -> dict[str, Value]:
    """The same from a file that is being replaced, if that is of a model that chats alike."""
    try:
        old = container.read(earlier).metadata
    except (FileNotFoundError, ValueError):
        return {}
    if any(old.get(key) != new.get(key) for key in ("general.architecture", _TEMPLATE)):
        return {}
    return {key: x for key, x in old.items() if key.startswith(("general.sampling.", _TEMPLATE))}


def _sampling(fields: Fields) -> dict[str, Value]:
    keys: dict[str, Value] = {
        name: np.float32(fields.positive(key) if fields.get(key) else 0)
        for key, name in _SAMPLING.items()
        if fields.get(key) is not None
    }
    if fields.get("top_k") is not None:
        keys["top_k"] = np.int32(fields.count("top_k", least=-1))
    return {f"general.sampling.{name}": value for name, value in keys.items()}


def _templates(named: dict[str, str], tokenizer: Tokenizer) -> dict[str, Value]:
    others = {re.sub(r"\W", "_", x, flags=re.ASCII): text for x, text in named.items()}
    others.pop("default", None)
    templates = {f".{name}": text for name, text in others.items()}
    if tokenizer.template is not None:
        templates[""] = tokenizer.template
    keys: dict[str, Value] = {
        _TEMPLATE + suffix: _self_contained(text, tokenizer) for suffix, text in templates.items()
    }
    if others:
        keys["tokenizer.chat_templates"] = list(others)
    return keys


def _named(folder: Path) -> dict[str, str]:
    """Templates for other uses, such as calling tools."""
    found = listed_templates(Fields.read(folder / "tokenizer_config.json", optional=True))
    return found | {path.stem: read_text(path) for path in layout.other_templates(folder)}


def _self_contained(template: str, tokenizer: Tokenizer) -> str:
    """A GGUF file's template is told the spellings of BOS and EOS, so it must set any others."""
    words = set(re.findall(r"\b[A-Za-z]\w*_token\b", template)) - {"bos_token", "eos_token"}
    lines = [
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}"
        for name, text in tokenizer.named_tokens
        if name in words
    ]
    return "\n".join([*lines, template])
