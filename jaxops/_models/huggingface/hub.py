"""Downloads a model from the Hugging Face hub, or finds it in the hub's cache."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils

from jaxops._models.huggingface import config

_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


class _Bar(utils.tqdm):
    """Shows only on a terminal, and only once there is something to wait for."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **{"disable": None, "delay": 1, **settings})


def download(repo: str) -> Path:
    try:
        # An unsupported model is refused before its weights are fetched.
        if not isinstance(huggingface_hub.try_to_load_from_cache(repo, "config.json"), str):
            huggingface_hub.hf_hub_download(repo, "config.json")
        config.read(Path(str(huggingface_hub.try_to_load_from_cache(repo, "config.json"))).parent)
        folder = huggingface_hub.snapshot_download(
            repo, allow_patterns=_FILES, ignore_patterns="*/*", tqdm_class=_Bar
        )
    except errors.GatedRepoError:
        raise FileNotFoundError(
            f"{repo} is gated: ask for access on its hub page, then run `hf auth login`"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise FileNotFoundError(
            f"{repo} is not a folder, is not in the cache, and could not be fetched from the hub"
        ) from None
    except errors.EntryNotFoundError:
        raise FileNotFoundError(f"{repo} has no config.json") from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(f"{repo} is neither a folder nor a model on the hub") from None
    return Path(str(folder))
