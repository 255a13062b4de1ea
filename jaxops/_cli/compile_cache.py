"""Chooses where compiled programs are kept between runs, by the settings of JAX's own cache."""

import os
import warnings
from pathlib import Path

import jax

from jaxops._core import store

_MAX_BYTES = 64 << 20  # Some hundreds of programs.


def enable() -> None:
    settings = jax.config.values
    chosen, max_bytes = (settings[f"jax_compilation_cache_{x}"] for x in ("dir", "max_size"))
    # A bucket, such as gs://, is left to JAX.
    if not settings["jax_enable_compilation_cache"] or chosen == "" or "://" in str(chosen):
        return
    if not chosen and "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        max_bytes = _MAX_BYTES
    jax.config.update("jax_enable_compilation_cache", False)  # It would keep each program again.
    # JAX would make arguments of large constants, and a stored program takes only its inputs.
    jax.config.update("jax_embedded_constants_max_bytes", 2**31 - 1)
    try:
        folder = chosen or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxops"
        )
        store.in_use = store.Store(Path(folder), max_bytes)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"compiled programs cannot be kept: {error}", stacklevel=1)
