"""The grammar of a call's arguments, from their schema.

llguidance applies a schema's rules only to JSON. So a value that has rules is JSON in every style,
and the readers of calls take that too.
"""

import re
from typing import Any

from jaxops._text import bare_values
from jaxops._text.bare_values import Schema
from jaxops._text.call_styles import END_PARAMETER, Style
from jaxops._text.lark import Lark, literal
from jaxops._text.loose_json import FENCE

_COMBINED = {"allOf", "anyOf", "oneOf", "$ref"}
_NO_RULES = {"type", "title", "description", "default", "examples"}
_BARE_KEY = re.compile(r"[\w.-]+")
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""
_MAX_DEPTH = 8


def of(lark: Lark, style: Style, name: str, schema: Schema) -> str:
    """In JSON an object, and otherwise only its members."""
    if style not in (Style.XML, Style.FENCED, Style.PYTHON):
        # A function takes no arguments but those that it lists.
        is_closed = "properties" in schema and _COMBINED.isdisjoint(schema)
        defaults = {"type": "object"} | ({"additionalProperties": False} if is_closed else {})
        return lark.json(defaults | schema)
    keys = "".join(bare_values.properties(schema)) if style is Style.XML else ""
    if not _is_listed(schema) or ">" in keys or "\n" in keys:
        raise ValueError(f"for this model, the schema of {name!r} must list plain `properties`")
    values = _Values(lark, style, schema)
    return values.parameters() if style is Style.XML else values.members(schema, depth=0)


def _is_listed(schema: Schema) -> bool:
    properties, required = bare_values.properties(schema), schema.get("required", [])
    has_all = isinstance(required, list) and all(str(key) in properties for key in required)
    return has_all and _COMBINED.isdisjoint(schema)


def _is_plain(schema: Any, kind: str, *keys: str) -> bool:
    is_typed = isinstance(schema, dict) and schema.get("type") == kind
    return is_typed and schema.keys() <= {*_NO_RULES, *keys}


def _key(key: str, sign: str) -> str:
    return literal((key if _BARE_KEY.fullmatch(key) else literal(key)) + sign)


class _Values:
    """`root` is the schema of all the arguments."""

    def __init__(self, lark: Lark, style: Style, root: Schema) -> None:
        self._lark, self._root, self._is_fenced = lark, root, style is Style.FENCED
        self._sign, self._comma = (":", '","') if self._is_fenced else ("=", '", "')

    def parameters(self) -> str:
        parts, required = [], self._root.get("required", [])
        for key, schema in bare_values.properties(self._root).items():
            opening = literal(f"<parameter={key}>\n")
            parts.append(rf'({opening} {self._bare(schema)} "\n")' + "?" * (key not in required))
        return " ".join(parts)

    def members(self, schema: Schema, depth: int) -> str:
        """The required ones and any others, in the order in which a template shows them."""
        properties, required = bare_values.properties(schema), schema.get("required", [])
        some, may_be_none = "", True
        for key in sorted(properties, key=str.lower) if self._is_fenced else properties:
            member = f"{_key(key, self._sign)} {self._value(properties[key], depth + 1)}"
            further = f"{some} ({self._comma} {member})" + "?" * (key not in required)
            some = self._lark.rule(" | ".join([further] * bool(some) + [member] * may_be_none))
            may_be_none &= key not in required
        return f"{some}?" if some and may_be_none else some

    def _bare(self, schema: Any) -> str:
        """With its closing tag."""
        if bare_values.takes_any_text(schema, self._root):
            return self._lark.text_to(END_PARAMETER)
        if choices := bare_values.choices(schema, self._root):
            value = " | ".join(literal(f"{text}\n") for text in choices)
        else:
            value = self._json(schema) + r' "\n"'
        return f"({value}) {self._lark.marked(END_PARAMETER)}"

    def _value(self, schema: Any, depth: int) -> str:
        if depth < _MAX_DEPTH and _is_plain(schema, "array", "items"):
            item = self._lark.rule(self._value(schema.get("items", {}), depth + 1))
            return f'"[" ({item} ({self._comma} {item})*)? "]"'
        is_record = _is_plain(schema, "object", "properties", "required", "additionalProperties")
        is_record = is_record and bool(bare_values.properties(schema)) and _is_listed(schema)
        if depth < _MAX_DEPTH and is_record and self._is_fenced:
            return f'"{{" {self.members(schema, depth)} "}}"'
        return f"({' | '.join([*self._strings(schema), self._json(schema)])})"

    def _strings(self, schema: Any) -> list[str]:
        """In the style's own quotes."""
        fence = self._lark.marked(FENCE)
        if bare_values.takes_any_text(schema, self._root):
            return [f"{fence} {self._lark.text_to(FENCE)}" if self._is_fenced else _SINGLE_QUOTED]
        choices = (bare_values.choices(schema, self._root) or {}).values()
        texts = [x for x in choices if isinstance(x, str) and x and FENCE not in x]
        return [
            f"{fence} {literal(x)} {fence}" if self._is_fenced else literal(repr(x)) for x in texts
        ]

    def _json(self, schema: Any) -> str:
        """Or Python's word for a boolean, which is how many templates print one."""
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        value = self._lark.json(shared | {"allOf": [schema]})
        return f'({value} | "True" | "False")' if _is_plain(schema, "boolean") else value
