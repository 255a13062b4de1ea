"""Reads flags as llama.cpp does."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from jaxops._cli import output


class Parser(argparse.ArgumentParser):
    """A flag is a whole word: argparse alone takes `-ngl` for `-n gl`, and `-hf` for `-h -f`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args(list(self._unambiguous(words)), namespace)

    def error(self, message: str) -> NoReturn:
        output.report(f"{message} (see `{self.prog} --help`)")
        sys.exit(2)

    def _unambiguous(self, words: Sequence[str]) -> Iterator[str]:
        """Joins each flag to its value, which may then begin with a dash."""
        flags, rest = self._option_string_actions, iter(words)
        for word in rest:
            is_flag = word.startswith("-") and word not in ("-", "--")
            if not is_flag:
                yield word
                if word == "--" or self._subparsers:  # A command has a parser of its own.
                    yield from rest
                continue
            written, equals, value = word.partition("=")
            flag = written.replace("_", "-")
            if flag not in flags:
                self.error(f"unrecognized arguments: {written}")
            if flags[flag].nargs == 0:
                yield flag + equals + value
                continue
            if not equals:
                value = next(rest, "--")
            if value == "--" or (value in flags and not equals):
                self.error(f"{written} needs a value")
            yield f"{flag}={value}"
