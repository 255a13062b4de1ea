"""What the commands that run a model share: its flags, a compile cache and a progress bar."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import jax

import jaxops

if TYPE_CHECKING:
    from jaxops._models import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m", "--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)"
    )
    group.add_argument("--quantize", metavar="FORMAT", help="q8_0 or q4_0, applied while loading")


def load(arguments: argparse.Namespace) -> "Model":
    from rich.console import Console
    from rich.progress import Progress

    _keep_compiled_programs()
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("Loading", total=1.0)

    def show(fraction: float) -> None:
        # Not before: a download draws its own bars.
        if not bar.live.is_started:
            bar.start()
        bar.update(task, completed=fraction)

    try:
        return jaxops.load(arguments.model, quantize=arguments.quantize, progress=show)
    finally:
        if bar.live.is_started:
            bar.stop()


def _keep_compiled_programs() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "jaxops"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
