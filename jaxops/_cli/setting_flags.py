"""The flags of the settings of `jaxops.generate`, made from their declarations."""

import argparse
import functools
import re
from pathlib import Path
from typing import Any

from jaxops._cli import prompt_text
from jaxops._engine.declaration import Flag, declared
from jaxops._engine.settings import Settings

_METAVARS: dict[Any, str] = {int: "N", float: "X", Path: "FILE"}


def add_arguments(parser: argparse.ArgumentParser, *only: str, defaults: bool = True) -> None:
    """Every flag, or `only` those of these settings. The help may leave out their `defaults`."""
    settings, group = declared(Settings), functools.cache(parser.add_argument_group)
    spelled = {name: _name(setting.flags[0]) for name, setting in settings.items() if setting.flags}
    for setting in (settings[name] for name in only or settings):
        about = re.sub(r"`(\w+)`", lambda name: spelled.get(name[1], name[0]), setting.help)
        about = about if defaults else about.partition(" Default: ")[0]
        for flag in setting.flags:
            help = f"{about * (flag is setting.flags[0])} {flag.note}".replace("%", "%%")
            form: dict[str, Any] = {"action": "store_const", "const": True}
            if setting.type is not bool:
                parse = flag.parse or (setting.type if setting.type in _METAVARS else str)
                form = {"action": "append" if flag.repeats else "store", "type": parse}
                form["metavar"] = flag.metavar or _METAVARS.get(parse, "TEXT")
            add = group(setting.group).add_argument
            add(*flag.spellings.split(), dest=_name(flag), default=flag.default, help=help, **form)


def read(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given. A bad one is refused here, before the wait for the model."""
    given, chosen = vars(arguments), dict[str, Any]()
    for name, setting in declared(Settings).items():
        flags = {_name(flag): flag for flag in setting.flags if given.get(_name(flag)) is not None}
        for spelling, flag in flags.items():
            value = _meaning(flag, given[spelling], given.get("escape", False))
            try:
                Settings(**{name: value})
            except ValueError as error:
                raise ValueError(f"{spelling}: {error}") from None
            if chosen.setdefault(name, value) != value:
                got = " and ".join(f"{other} {given[other]!s:.80}" for other in flags)
                raise ValueError(f"{' and '.join(flags)} must be the same; got {got}")
    return chosen


def _name(flag: Flag) -> str:
    return flag.spellings.split()[0]


def _meaning(flag: Flag, value: Any, escape: bool) -> Any:
    if flag.is_text or flag.parse is Path:
        text = functools.partial(prompt_text.join, escape=escape and flag.is_text, keep_ending=True)
        value = [text([part]) for part in value] if flag.repeats else text([value])
    return flag.meaning(value)
