"""Checks and times the kernels on this machine's GPUs, and keeps the winners."""

import argparse
import contextlib
import json
import os
import sys
import warnings

import jaxops
from jaxops._core import options, records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        results = jaxops.tune()
    if arguments.json:
        print(json.dumps(results))


def once() -> None:
    """Tunes a GPU that has no record, unless the results would not be used or kept."""
    if options.current().implementation or not (cards := records.untuned()):
        return
    try:
        folder = cards[0].path.parent
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} cannot be written")
        with contextlib.redirect_stdout(sys.stderr):
            jaxops.tune()
    except OSError as error:
        warnings.warn(f"the GPU is not tuned, and runs plain JAX: {error}", stacklevel=1)
