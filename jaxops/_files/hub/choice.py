"""Picks the model among the files of a repo, as llama.cpp does."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from jaxops._files.gguf import multipart
from jaxops._files.huggingface import layout

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Projectors, importance matrices and draft heads, which are published beside their models.
_NOT_A_MODEL = re.compile("mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")


def gguf_file(repo: str, names: Collection[str], tag: str | None) -> str | None:
    """The first part of the GGUF model to load, or None for the repo's safetensors."""
    if tag is None and "config.json" in names and (layout.SINGLE in names or layout.INDEX in names):
        return None
    files = sorted(name for name in names if name.endswith(".gguf") and multipart.is_first(name))
    if found := next((name for name in files if PurePosixPath(name).stem == tag), None):
        return found
    models = [name for name in files if not _NOT_A_MODEL.search(PurePosixPath(name).name)]
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        for before in ("^|[-./]", "_"):
            # A whole word, so that F16 does not pick BF16, nor Q6_K pick Q6_K_L.
            word = re.compile(rf"({before}){re.escape(wanted)}[-.]", re.IGNORECASE)
            if found := next(filter(word.search, models), None):
                return found
    if tag is None and len(models) == 1:
        return models[0]

    listed = ", ".join(models or files) or "none"
    if tag:
        raise FileNotFoundError(f"{repo} has no GGUF file for {tag}; it has {listed}")
    if not files:
        missing = layout.SINGLE if "config.json" in names else "config.json"
        raise FileNotFoundError(f"{repo} has no {missing} and no GGUF file")
    example = PurePosixPath((models or files)[0]).stem
    raise ValueError(
        f"choose a file of {repo} by its type or its name, as in {repo}:{example}; it has {listed}"
    )
