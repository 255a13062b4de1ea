"""The `jaxops` command: flags in, library calls, text out."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax

import jaxops
from jaxops import _process
from jaxops._cli import batch, chat, generate, info, output, perplexity, quantize, serve, tune
from jaxops._cli.parser import Parser

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "batch": batch,
    "perplexity": perplexity,
    "quantize": quantize,
    "tune": tune,
    "info": info,
}
# What a shell reports for a program that the signal ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def _parser() -> Parser:
    parser = Parser(prog="jaxops", description=jaxops.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxops {jaxops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _show_warning(message: object, *_: Any) -> None:
    output.report(message, "warning")


def _drop_unwritten_output() -> None:
    """Python would try it again while exiting, and complain."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, by default that of this process, and returns its exit status."""
    if argv is None:
        _process.take_over()
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED
    except ModuleNotFoundError as error:
        output.report(f"{error.name} is missing; install jaxops with its `models` extra")
        return 1
    except (ValueError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        output.report(str(error) or "out of memory")
        return 1
    finally:
        _drop_unwritten_output()
    return 0
