"""The ways in which models write tool calls, and how to read each."""

import enum
import re
from collections.abc import Mapping
from typing import Any

from jaxops._text import bare_values
from jaxops._text.messages import Tool, arguments_of, parse_json

ToolCall = dict[str, Any]  # Its "name" and its "arguments".
Schemas = Mapping[str, dict[str, Any]]  # Of each tool's arguments, by its name.

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
PYTHON_TAG = "<|python_tag|>"

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*)", re.DOTALL)


class Style(enum.Enum):
    HERMES = 'between tags: {"name": ..., "arguments": ...}'
    XML = "between tags: <function=NAME> <parameter=KEY> VALUE </parameter> </function>"
    LLAMA = 'the whole reply: {"name": ..., "parameters": ...}'


def style_of(template: str) -> Style | None:
    if CALL in template and "<function=" in template:
        return Style.XML
    if CALL in template and re.search(r'"arguments\\?"', template):
        return Style.HERMES
    if "ipython" in template and re.search(r'"parameters\\?"', template):
        return Style.LLAMA
    return None


def schemas_of(tools: list[Tool]) -> Schemas:
    functions = (tool["function"] for tool in tools)
    return {x["name"]: x.get("parameters") or {"properties": {}} for x in functions}


def read(style: Style, text: str, schemas: Schemas) -> ToolCall | None:
    """The call in `text`, which has no tags around it, if it is one."""
    try:
        if style is Style.XML:
            return _read_xml(text.strip(), schemas)
        match parse_json(text):
            case {"name": str(name), **rest}:
                given = rest.get("arguments", rest.get("parameters"))
                # Without tags, only its name and keys tell a call from an answer in JSON.
                if style is Style.HERMES or (name in schemas and given is not None):
                    return {"name": name, "arguments": arguments_of({} if given is None else given)}
    except ValueError:
        pass
    return None


def _read_xml(text: str, schemas: Schemas) -> ToolCall | None:
    if not (function := _FUNCTION.fullmatch(text)):
        return None
    *parameters, rest = function[2].split(END_PARAMETER)
    root, arguments = schemas.get(function[1], {}), {}
    for parameter in parameters:
        if not (match := _PARAMETER.fullmatch(parameter)):
            return None
        schema = bare_values.properties(root).get(match[1])
        arguments[match[1]] = bare_values.read(match[2].removesuffix("\n"), schema, root)
    return None if rest.strip() else {"name": function[1], "arguments": arguments}
