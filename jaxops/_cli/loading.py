"""The flags that name a model, and its loading behind a progress bar."""

import argparse
from typing import TYPE_CHECKING

import jaxops
from jaxops import _process
from jaxops._cli import compile_cache, progress, tune
from jaxops._text import chat_template

if TYPE_CHECKING:
    from jaxops._models import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "-m",
        "--model",
        default=DEFAULT_MODEL,
        help="a hub id, a folder or a GGUF file (default: %(default)s)",
    )
    add("-hf", "-hfr", "--hf-repo", dest="model", metavar="REPO[:TYPE]", help="or a hub id")
    group.add_argument(
        "--quantize", metavar="TYPE", help="such as q8_0 or q4_k_m, applied while loading"
    )
    group.add_argument("--revision", help="the branch, tag or commit of a hub id")
    group.add_argument("--lora", metavar="ADAPTER", help="a folder or hub id with PEFT's files")


def load(arguments: argparse.Namespace, source: str | None = None) -> "Model":
    """The model of `-m`, or another with the same `--quantize`."""
    own = {}
    if source is None:
        source, own = arguments.model, {"revision": arguments.revision, "lora": arguments.lora}
        chat_template.prepare()
        compile_cache.enable()
        tune.once()
    with _process.tidy_when_killed(), progress.bar("Loading") as show:
        return jaxops.load(source, quantize=arguments.quantize, progress=show, **own)
