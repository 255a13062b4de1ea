"""Arguments in the XML style, where a string has no quotes and only its schema tells its type."""

import json
from typing import Any

from jaxops._text.messages import parse_json

Schema = dict[str, Any]

_MAX_ALTERNATIVES = 64  # References may form a cycle.
_OF_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As templates write them.
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_STRING_RULES = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "$ref"}


def properties(root: Schema) -> dict[str, Any]:
    found = root.get("properties")
    return found if isinstance(found, dict) else {}


def read(text: str, schema: Any, root: Schema) -> Any:
    """The value of `text`. `root` is the schema of all the arguments."""
    if text in (listed := choices(schema, root) or {}):
        return listed[text]
    try:
        value = parse_json(_OF_PYTHON.get(text.strip(), text))
    except ValueError:
        return text
    if not takes_any_text(schema, root):
        return value
    kinds = {_TYPES.get(type(value), "null"), *["number"] * (type(value) is int)}
    fits = any(kind in _types(x) for x in _alternatives(schema, root) for kind in kinds)
    return value if fits and not isinstance(value, str) else text


def takes_any_text(schema: Any, root: Schema) -> bool:
    each = _alternatives(schema, root)
    return any("string" in _types(x) and _STRING_RULES.isdisjoint(x) for x in each)


def choices(schema: Any, root: Schema) -> dict[str, Any] | None:
    """Each value by its text, if the schema lists them all."""
    values = []
    for x in _alternatives(schema, root):
        listed = (
            [x["const"]] if "const" in x else [None] if _types(x) == ["null"] else x.get("enum")
        )
        if not isinstance(listed, list):
            return None
        values += listed
    return {x if isinstance(x, str) else json.dumps(x, ensure_ascii=False): x for x in values}


def _types(schema: Schema) -> list[Any]:
    given = schema.get("type", ["string", "null", *_TYPES.values()])
    return given if isinstance(given, list) else [given]


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    found, waiting = [], [schema]
    for _ in range(_MAX_ALTERNATIVES):
        match waiting.pop() if waiting else ...:
            case {"anyOf": [*each]} | {"oneOf": [*each]}:
                waiting += each
            case {"$ref": str(path)} if path.startswith("#/"):
                target: Any = root
                for key in path.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                waiting.append(target)
            case dict(leaf):
                found.append(leaf)
            case None | True:
                found.append({})
    return [{"$ref": "too deep"}] if waiting else found
