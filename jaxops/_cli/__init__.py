"""The `jaxops` command: flags in, library calls, text out."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

import jaxops
from jaxops._cli import chat, generate, info, perplexity, quantize

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "perplexity": perplexity,
    "quantize": quantize,
    "info": info,
}
# What a shell reports for a program that the signal ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _report(f"{message} (see `{self.prog} --help`)")
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxops", description=jaxops.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jaxops {jaxops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _report(problem: object, kind: str = "error") -> None:
    print(f"jaxops: {kind}:", *str(problem).split("\n"), file=sys.stderr)


def _show_warning(message: object, *_: Any) -> None:
    _report(message, "warning")


def _drop_unwritten_output() -> None:
    """Python would try it again while exiting, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED
    except ModuleNotFoundError as error:
        _report(f"{error.name} is missing; install jaxops with its `models` extra")
        return 1
    except (ValueError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        _report(str(error) or "out of memory")
        return 1
    finally:
        _drop_unwritten_output()
    return 0
