"""The sampling that a model's files suggest, by the names of `generate`'s settings."""

from pathlib import Path
from typing import Any

from jaxops._files.fields import Fields
from jaxops._files.gguf import multipart

_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "penalty_window": "penalty_last_n",
    "mirostat": "mirostat",
    "tau": "mirostat_tau",
    "eta": "mirostat_eta",
}
_JSON_KEYS = "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"
_MINUS_ONE = {"top_k": 0, "penalty_window": 2**31 - 1}  # Both mean all.


def suggested(model: Path) -> dict[str, Any]:
    """From a folder's `generation_config.json`, or from a GGUF file. The values are unchecked."""
    if model.is_dir():
        fields = Fields.read(model / "generation_config.json", optional=True)
        found = {name: fields.get(name) for name in _JSON_KEYS}
        found |= {"temperature": 0.0} if fields.get("do_sample") is False else {}
    else:
        fields = multipart.read(model).fields(model.name)
        found = {name: fields.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    found |= {name: meaning for name, meaning in _MINUS_ONE.items() if found.get(name) == -1}
    return {name: value for name, value in found.items() if value is not None}
