"""The flags that `serve` and `batch` share, and the model that they make of them."""

import argparse
import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxops import _process
from jaxops._cli import generate, loading, setting_flags
from jaxops._engine.settings import Settings

if TYPE_CHECKING:
    from jaxops._server.service import Service

_DEFAULTS = """max_new_tokens temperature top_k typical_p top_p min_p temperature_last
    repetition_penalty frequency_penalty presence_penalty penalty_window mirostat tau eta"""
_OF_ENGINE = "cache_dtype draft_tokens threads threads_batch threads_draft threads_batch_draft"


def names_in(flag: str) -> list[str]:
    if not all(names := [name.strip() for name in flag.split(",")]):
        raise argparse.ArgumentTypeError("must not be empty")  # As a shell's unset variable is.
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-a", "--alias", type=names_in, metavar="NAME,...", help="the model's name in requests")
    add("-np", "--parallel", type=int, default=-1, metavar="N", help="replies at once; -1: 32")
    add(
        *("-c", "--ctx-size"),
        type=int,
        default=0,
        metavar="N",
        help="tokens in the cache, which all requests share; 0: it grows as they need",
    )
    generate.add_draft_arguments(parser)
    loading.add_arguments(parser)
    setting_flags.add_arguments(parser, *_DEFAULTS.split(), *_OF_ENGINE.split(), defaults=False)
    parser.epilog = "The flags of length and sampling hold where a request says nothing."


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is missing; install jaxops with its `serve` extra"
        raise ValueError(message) from None


def names(arguments: argparse.Namespace) -> list[str]:
    """A file or a folder goes by its own name, which tells nothing of the machine."""
    source = arguments.model
    is_local = os.path.exists(path := os.path.expanduser(source))
    return [*(arguments.alias or [os.path.basename(os.path.abspath(path))] * is_local), source]


def load(arguments: argparse.Namespace) -> "Service":
    from jaxops._files import sampling
    from jaxops._models.loading import locate
    from jaxops._server.service import Service

    chosen = setting_flags.read(arguments)
    sizes = {
        "-np": {"max_sequences": None if arguments.parallel == -1 else arguments.parallel},
        "-c": {"cache_tokens": arguments.ctx_size or None},
    }
    for flag, setting in sizes.items():
        chosen |= _checked(setting, flag)
    model, chosen = generate.load(arguments, chosen)
    with _process.tidy_when_killed():
        suggested = sampling.suggested(locate(arguments.model, arguments.revision))
    suggested = {name: x for name, x in suggested.items() if name not in chosen}
    # A greedy request still has the model's filters, and is no mistake.
    warnings.filterwarnings("ignore", ".* do nothing at temperature 0")
    origin = f"the sampling that {arguments.model} suggests"
    return Service(model, names(arguments), _checked(suggested, origin) | chosen)


def _checked(settings: dict[str, object], origin: str) -> dict[str, object]:
    try:
        Settings.of(settings)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None
    return settings
