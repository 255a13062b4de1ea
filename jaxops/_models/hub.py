"""Downloads a model from the Hugging Face hub, or finds it in the hub's cache."""

import glob
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils

from jaxops._models.gguf import splits
from jaxops._models.huggingface import checkpoint, config

_SETTINGS = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # As in llama.cpp.
_NOT_A_MODEL = re.compile("mmproj|imatrix")


class _Bar(utils.tqdm):
    """Shows only on a terminal, and only once there is something to wait for."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **{"disable": None, "delay": 1, **settings})


def download(repo: str, tag: str | None) -> Path:
    """The repo's folder of safetensors; if it has none, or a `tag` is given, a GGUF file."""
    try:
        if tag is None and any(_is_cached(repo, name) for name in checkpoint.ENTRY_FILES):
            return _safetensors(repo)
        names = _listing(repo)
        has_gguf = any(name.endswith(".gguf") for name in names)
        if tag is None and (not has_gguf or any(name in names for name in checkpoint.ENTRY_FILES)):
            return _safetensors(repo)
        name = _choose(repo, names, tag)
        return _fetch(repo, [glob.escape(part) for part in splits.names(name)]) / name
    except errors.GatedRepoError:
        raise FileNotFoundError(
            f"{repo} is gated: ask for access on its hub page, then run `hf auth login`"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise FileNotFoundError(
            f"{repo} is not a folder, is not in the cache, and could not be fetched from the hub"
        ) from None
    except errors.EntryNotFoundError:
        raise FileNotFoundError(f"{repo} has no config.json and no GGUF file") from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(f"{repo} is neither a folder nor a model on the hub") from None
    except (OSError, ValueError):
        raise
    except Exception as error:  # The HTTP client's own, such as for a transfer that broke off.
        raise ConnectionError(f"the download of {repo} failed: {error}") from error


def _is_cached(repo: str, name: str) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(repo, name), str)


def _fetch(repo: str, patterns: list[str], **settings: Any) -> Path:
    return Path(
        huggingface_hub.snapshot_download(
            repo, allow_patterns=patterns, tqdm_class=_Bar, **settings
        )
    )


def _listing(repo: str) -> list[str]:
    """The files on the hub or, if that cannot be reached, those in the cache."""
    try:
        return huggingface_hub.list_repo_files(repo)
    except errors.RepositoryNotFoundError:
        raise
    except Exception:  # Which one depends on the HTTP client of the library's version.
        folder = _fetch(repo, [], local_files_only=True)
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _safetensors(repo: str) -> Path:
    # An unsupported model is refused before its weights are fetched.
    if not _is_cached(repo, "config.json"):
        huggingface_hub.hf_hub_download(repo, "config.json")
    config.read(Path(str(huggingface_hub.try_to_load_from_cache(repo, "config.json"))).parent)
    patterns = [*_SETTINGS, *checkpoint.ENTRY_FILES, "model*.safetensors"]
    return _fetch(repo, patterns, ignore_patterns="*/*")


def _choose(repo: str, names: list[str], tag: str | None) -> str:
    models = [
        name
        for name in sorted(names, key=lambda name: (len(name), name))
        if name.endswith(".gguf") and splits.is_first(name) and not _NOT_A_MODEL.search(name)
    ]
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        # A whole word, so that F16 does not pick BF16, nor Q6_K pick Q6_K_L.
        word = re.compile(rf"(^|[-./_]){re.escape(wanted)}[-.]", re.IGNORECASE)
        if found := next(filter(word.search, models), None):
            return found
    if tag is None and len(models) == 1:
        return models[0]
    listed = ", ".join(sorted(models)) or "none"
    if tag:
        raise FileNotFoundError(f"{repo} has no GGUF file for {tag}; it has {listed}")
    raise ValueError(f"choose a file of {repo} by its type, as in {repo}:F16; it has {listed}")
