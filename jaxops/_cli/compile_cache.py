"""Keeps compiled programs on disk between runs, with JAX's own cache."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

_MAX_BYTES = 64 << 20  # About a thousand programs. JAX looks at each one whenever it adds another.
_FAILURE = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"


def enable() -> None:
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A folder that the user chose may serve other programs, so its size is theirs to choose too.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (caches / "jaxops").mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError) as error:
            warnings.warn(f"compiled programs cannot be kept: {error}", stacklevel=1)
            return
        jax.config.update("jax_compilation_cache_dir", str(caches / "jaxops"))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    if jax.config.values["jax_compilation_cache_max_size"] > 0:
        _date_undated_entries(folder)
    _replace_unreadable_entries(folder)


def _date_undated_entries(folder: Path) -> None:
    """JAX stores nothing more once an entry lacks its time of use. An empty one is the oldest."""
    with contextlib.suppress(OSError):
        for entry in folder.glob("*-cache"):
            entry.with_name(entry.name.removesuffix("cache") + "atime").touch()


def _replace_unreadable_entries(folder: Path) -> None:
    """JAX writes in place, and never over an entry, so one that was cut short would stay so.

    It tells of one only by a warning, which names the program, and then compiles and stores it.
    """
    show_warning = warnings.showwarning

    def heal_or_show(message: Any, *details: Any) -> None:
        failure = re.match(_FAILURE, str(message))
        if not failure:
            show_warning(message, *details)
        elif failure[1] == "reading":
            with contextlib.suppress(OSError):
                for file in folder.glob(f"{glob.escape(failure[2])}-*"):
                    file.unlink(missing_ok=True)

    warnings.filterwarnings("always", _FAILURE)
    warnings.showwarning = heal_or_show  # type: ignore[assignment]
