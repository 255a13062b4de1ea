"""How a setting is declared. Its validation, its flags and its help all follow from that."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Flag(NamedTuple):
    spellings: str
    note: str = ""  # Follows the setting's help. For a second flag, it is the whole help.
    meaning: Callable[[Any], Any] = lambda parsed: parsed  # Gives the setting's value.
    parse: Callable[[str], Any] | None = None  # By default its type. A Path gives its text.
    metavar: str | None = None
    default: Any = None  # Where leaving the flag out counts as giving this.
    repeats: bool = False  # What was parsed is then a list.
    is_text: bool = False  # `-e` applies to it.


class Setting(NamedTuple):
    """A bool, str, int or float is checked by its type and range, and any other by `check`."""

    group: str
    default: Any  # If it is None, None may be given too.
    help: str
    flags: list[Flag]
    least: float = -math.inf
    most: float = math.inf
    check: Callable[[Any], Any] = lambda given: given  # The value to keep, or ValueError.
    alias: str | None = None
    type: Any = None  # From the field's annotation.

    def checked(self, name: str, given: Any) -> Any:
        """The value, in Python's own types."""
        value = self.check(given)
        if self.type is bool:
            if not isinstance(scalar(value), int | None):  # The text "false" would count as true.
                raise ValueError(f"{name} must be True or False; got {value!r:.80}")
            return bool(value)
        if self.type is str and not isinstance(value, str | None):
            raise ValueError(f"{name} must be text; got {value!r:.80}")
        if self.type in (int, float) and (value is not None or self.default is not None):
            return number(name, value, self.type, self.least, self.most)
        return value


def declare(group: str, default: Any, help: str, *flags: Flag | str, **rules: Any) -> Any:
    """A dataclass's field. A flag may be just its spellings; `rules` are those of `Setting`."""
    help += f" Default: {default:g}." if type(default) in (int, float) else ""
    whole = [Flag(flag) if isinstance(flag, str) else flag for flag in flags]
    setting = Setting(group, default, help, whole, **rules)
    return dataclasses.field(default=default, metadata={"setting": setting})


def declared(cls: type) -> dict[str, Setting]:
    """The settings of a dataclass. The type of `int | None` is int."""

    def of(field: Any) -> Setting:
        optional = (kind for kind in (int, float, str) if field.type == kind | None)
        return field.metadata["setting"]._replace(type=next(optional, field.type))

    return {field.name: of(field) for field in dataclasses.fields(cls)}


def scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def number(name: str, value: Any, kind: type, least: Any = -math.inf, most: Any = math.inf) -> Any:
    """`value` as an int, or as a float that is finite in float32."""
    x = scalar(value)
    is_right_kind = isinstance(x, numbers.Integral if kind is int else numbers.Real)
    if is_right_kind and least <= x <= most and (kind is int or abs(x) <= _FLOAT32_MAX):
        return kind(x)
    limits = [f"at least {least}"] * (least > -math.inf) + [f"at most {most}"] * (most < math.inf)
    expected = ", ".join(["an integer" if kind is int else "a finite number", *limits])
    raise ValueError(f"{name} must be {expected}; got {value!r:.80}")
