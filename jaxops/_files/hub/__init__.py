"""Downloads a model from the Hugging Face hub, or finds it in the hub's cache."""

import warnings
from collections.abc import Callable
from pathlib import Path

from jaxops._files.gguf import multipart
from jaxops._files.hub import cache, choice, remote
from jaxops._files.hub.remote import Commit
from jaxops._files.huggingface import layout

# How long the hub gets to list a repo, with and without a cached copy to run instead.
_CACHED_SECONDS, _UNCACHED_SECONDS = 3, 30


def download(repo: str, tag: str | None, revision: str, check: Callable[[Path], object]) -> Path:
    """The repo's folder of safetensors; if it has none, or a `tag` is given, a GGUF file.

    `check` gets a folder's settings, and may refuse the model before its weights are fetched.
    """

    def choose(commit: Commit) -> Callable[[], Path]:
        name = choice.gguf_file(repo, commit.names, tag)
        return lambda: _gguf(commit, name) if name else _safetensors(commit, check)

    return _latest(repo, revision, cache.find(repo, tag, revision), choose)


def download_adapter(repo: str, revision: str) -> Path:
    """The folder of PEFT's files."""

    def choose(commit: Commit) -> Callable[[], Path]:
        layout.check_adapter(repo, commit.names)
        return lambda: min(map(commit.fetch, layout.ADAPTER_FILES)).parent

    return _latest(repo, revision, cache.find_adapter(repo, revision), choose)


def _latest(
    repo: str, revision: str, cached: Path | None, choose: Callable[[Commit], Callable[[], Path]]
) -> Path:
    """The `cached` copy stands in if the hub fails, but not if it lacks what `choose` looks for."""
    try:
        commit = remote.latest(repo, revision, _CACHED_SECONDS if cached else _UNCACHED_SECONDS)
    except OSError:
        if cached is None:
            raise
        return cached
    fetch = choose(commit)
    try:
        path = fetch()
    except OSError as error:
        if cached is None:
            raise
        warnings.warn(f"{error}; the cached {cached} runs instead", stacklevel=1)
        return cached
    cache.mark_latest(repo, revision, commit.sha)
    return path


def _gguf(commit: Commit, name: str) -> Path:
    first, *_ = map(commit.fetch, multipart.names(name))
    return first


def _safetensors(commit: Commit, check: Callable[[Path], object]) -> Path:
    """The weights come last, so a folder that has them is whole."""
    folder = commit.fetch("config.json").parent
    for name in sorted(filter(layout.is_setting, commit.names)):
        commit.fetch(name)
    check(folder)
    is_single = layout.SINGLE in commit.names
    for name in [layout.SINGLE] if is_single else layout.shards(commit.fetch(layout.INDEX)):
        commit.fetch(name)
    return folder
