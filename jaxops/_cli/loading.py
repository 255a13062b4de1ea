"""What the commands that run a model share: its flags, a compile cache and a progress bar."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

import jax

import jaxops
from jaxops._cli import progress

if TYPE_CHECKING:
    from jaxops._models import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        default=DEFAULT_MODEL,
        help="a hub id, a folder or a GGUF file (default: %(default)s)",
    )
    group.add_argument(
        "--quantize", metavar="TYPE", help="such as q8_0 or q4_k_m, applied while loading"
    )


def load(arguments: argparse.Namespace, source: str | None = None) -> "Model":
    """The model of `-m`, or another with the same flags."""
    source = arguments.model if source is None else source
    _keep_compiled_programs()
    with progress.bar("Loading") as show:
        return jaxops.load(source, quantize=arguments.quantize, progress=show)


def _keep_compiled_programs() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "jaxops"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
