"""Answers a file of requests in OpenAI's batch format, or goes on where a run was ended."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxops._cli import output, progress, service, text_file

_SECONDS_BETWEEN_NOTES = 10  # Where there is no terminal to draw a bar on.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    required: dict[str, Any] = {"required": True, "type": Path, "metavar": "FILE"}
    add("-i", "--input", "--input-file", help="a request on each line; - is stdin", **required)
    add("-o", "--output", "--output-file", help="gets a line for each; - is stdout", **required)
    service.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    with service.needing_extra():
        from jaxops._server import batch

    lines = batch.numbered(text_file.lines(arguments.input), service.names(arguments)[0])
    if not lines:
        raise ValueError(f"{text_file.name_of(arguments.input)} holds no requests")
    path = arguments.output
    is_stdout = path == Path("-")
    if (
        not is_stdout
        and path.is_file()
        and arguments.input.exists()
        and path.samefile(arguments.input)
    ):
        raise ValueError(f"{path} is the input; write the replies to another file")
    stdout = contextlib.nullcontext(batch.Output(sys.stdout.buffer))
    with stdout if is_stdout else batch.opened(path, lines) as written:
        if written.count:
            output.note(f"{path} has {written.count} of the {len(lines)} replies.")
        if written.count < len(lines):
            replies = batch.replies(service.load(arguments), lines, written.count)
            with contextlib.closing(replies), _progress(len(lines)) as show:
                show(written.count)
                for reply in replies:
                    written.write(reply)
                    show(written.count)
    output.note(f"{written.count}/{len(lines)} requests, of which {len(written.failures)} failed")
    for failure in written.failures[:1]:
        output.report(f"line {failure['line']}: {failure['message']}", "warning")


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    noted = time.monotonic()

    def show(count: int) -> None:
        nonlocal noted
        draw(count / total)
        if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES and not sys.stderr.isatty():
            output.note(f"{count}/{total} requests")
            noted = time.monotonic()

    with progress.bar(f"{total} requests") as draw:
        yield show
