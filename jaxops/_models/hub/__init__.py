"""Downloads a model from the Hugging Face hub, or finds it in the hub's cache."""

import warnings
from pathlib import Path

from jaxops._models.gguf import splits
from jaxops._models.hub import cache, choice, remote
from jaxops._models.hub.remote import Commit
from jaxops._models.huggingface import config, layout

# How long the hub gets to list a repo, with and without a cached copy to run instead.
_CACHED_SECONDS, _UNCACHED_SECONDS = 3, 30


def download(repo: str, tag: str | None) -> Path:
    """The repo's folder of safetensors; if it has none, or a `tag` is given, a GGUF file."""
    cached = cache.find(repo, tag)
    try:
        commit = remote.latest(repo, _CACHED_SECONDS if cached else _UNCACHED_SECONDS)
    except OSError:
        if cached is None:
            raise
        return cached
    name = choice.gguf_file(repo, commit.names, tag)
    try:
        path = _gguf(commit, name) if name else _safetensors(commit)
    except OSError as error:
        if cached is None:
            raise
        warnings.warn(f"{error}; the cached {cached} runs instead", stacklevel=1)
        return cached
    cache.mark_latest(repo, commit.sha)
    return path


def _gguf(commit: Commit, name: str) -> Path:
    first, *_ = map(commit.fetch, splits.names(name))
    return first


def _safetensors(commit: Commit) -> Path:
    """The weights come last, so a folder that has them is whole."""
    folder = commit.fetch("config.json").parent
    for name in sorted(filter(layout.is_setting, commit.names)):
        commit.fetch(name)
    config.read(folder)  # An unsupported model is refused before its weights are fetched.
    is_single = layout.SINGLE in commit.names
    for name in [layout.SINGLE] if is_single else layout.shards(commit.fetch(layout.INDEX)):
        commit.fetch(name)
    return folder
