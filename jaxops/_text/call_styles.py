"""The ways in which models write tool calls, and how to read each."""

import dataclasses
import enum
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxops._text import bare_values, loose_json
from jaxops._text.loose_json import FENCE
from jaxops._text.messages import Tool, arguments_of, parse_json

ToolCall = dict[str, Any]  # Its "name" and its "arguments".
Schemas = Mapping[str, dict[str, Any]]  # Of each tool's arguments, by its name.

END_PARAMETER = "</parameter>"
CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*)", re.DOTALL)
_NAMED = re.compile(r"([^\s\[]++)\s*(?:\[CALL_ID\]\s*\w*)?\[ARGS\](.+)", re.DOTALL)
_FENCED = re.compile(r"call:([^\s{]++)(.+)", re.DOTALL)


class Quote(NamedTuple):
    """Around an argument, within which a marker is only text."""

    closings: tuple[str, ...]
    escapes: tuple[str, ...] = ()


_JSON = {'"': Quote(('"', "\n"), ("\\\\", '\\"'))}
_PYTHON = {x: Quote((x,), ("\\\\", f"\\{x}")) for x in "'\""}


@dataclasses.dataclass(frozen=True, eq=False)
class _Syntax:
    """
    Attributes:
        signs: Patterns, all of which a template in this style has.
        start: The marker before a call, or before a list of them.
        end: The marker after it. Without one, it lasts until the next call or the reply's end.
        quotes: By what opens each.
        inner: Other markers that a call may hold.
    """

    signs: tuple[str, ...]
    start: str = ""
    end: str = ""
    quotes: Mapping[str, Quote] = dataclasses.field(default_factory=lambda: _JSON)
    inner: tuple[str, ...] = ()


class Style(_Syntax, enum.Enum):
    """A template has the first one whose signs it shows."""

    # <function=NAME> <parameter=KEY> VALUE </parameter> </function>
    XML = (
        ("<tool_call>", "<function="),
        *("<tool_call>", "</tool_call>", {"<parameter=": Quote((END_PARAMETER,))}),
        (END_PARAMETER,),
    )
    # {"name": NAME, "arguments": {...}}
    HERMES = ("<tool_call>", r'"arguments\\?"'), "<tool_call>", "</tool_call>"
    # The whole reply: {"name": NAME, "parameters": {...}}
    LLAMA = ("ipython", r'"parameters\\?"'), "<|python_tag|>"
    # A message whose header has to=functions.NAME: {...}
    HARMONY = ((r"<\|channel\|>", r"<\|message\|>", r"functions\."),)
    # call:NAME{KEY:<|"|>TEXT<|"|>,KEY:1}
    FENCED = (r"<\|tool_call>",), "<|tool_call>", "<tool_call|>", {FENCE: Quote((FENCE,))}, (FENCE,)
    # [NAME(KEY="TEXT", KEY=1), ...]
    PYTHON = (
        (r"<\|tool_(call|list)_start\|>|List of tools: \[",),
        *("<|tool_call_start|>", "<|tool_call_end|>", _PYTHON),
    )
    # NAME[ARGS]{...}
    NAMED = (r"\[TOOL_CALLS\]", r"\[ARGS\]"), "[TOOL_CALLS]", "", _JSON, (CALL_ID, ARGUMENTS)
    # Both are [{"name": NAME, "arguments": {...}}, ...]
    OPEN_LIST = (r"\[TOOL_CALLS\]",), "[TOOL_CALLS]"
    TAGGED_LIST = ("<TOOLCALL>",), "<TOOLCALL>", "</TOOLCALL>"


def style_of(template: str) -> Style | None:
    return next((x for x in Style if all(re.search(sign, template) for sign in x.signs)), None)


def schemas_of(tools: list[Tool]) -> Schemas:
    functions = (tool["function"] for tool in tools)
    return {x["name"]: x.get("parameters") or {"properties": {}} for x in functions}


def read(style: Style, text: str, schemas: Schemas) -> list[ToolCall]:
    """The calls in `text`, which has no markers around it. None if any of it is not one."""
    text = text.strip()
    try:
        match style:
            case Style.XML:
                return [_read_xml(text, schemas)]
            case Style.HERMES:
                return [_call(parse_json(text))]
            case Style.LLAMA:
                # Without tags, only its name and keys tell a call from an answer in JSON.
                call = _call(parse_json(text), unless_given=None)
                return [call] if call["name"] in schemas else []
            case Style.NAMED if parts := _NAMED.fullmatch(text):
                return [{"name": parts[1], "arguments": arguments_of(parts[2])}]
            case Style.FENCED if parts := _FENCED.fullmatch(text):
                return [{"name": parts[1], "arguments": arguments_of(loose_json.strict(parts[2]))}]
            case Style.PYTHON | Style.OPEN_LIST | Style.TAGGED_LIST:
                listed = parse_json(loose_json.strict(text) if style is Style.PYTHON else text)
                return list(map(_call, listed if isinstance(listed, list) else [listed]))
    except ValueError:
        pass
    return []


def written(style: Style | None, calls: list[ToolCall]) -> str | None:
    """In the styles whose templates may expect calls as part of a message's text."""
    if style is Style.HERMES:
        return "\n".join(f"{style.start}\n{_json(call)}\n{style.end}" for call in calls)
    if style is Style.PYTHON:
        return f"{style.start}[{', '.join(map(_in_python, calls))}]{style.end}"
    return None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _in_python(call: ToolCall) -> str:
    given = call["arguments"].items()
    each = (f"{key}={_json(x) if isinstance(x, str) else repr(x)}" for key, x in given)
    return f"{call['name']}({', '.join(each)})"


def _call(value: Any, unless_given: str | None = "{}") -> ToolCall:
    match value:
        case {"name": str(name), **rest}:
            given = rest.get("arguments", rest.get("parameters"))
            return {
                "name": name,
                "arguments": arguments_of(unless_given if given is None else given),
            }
    raise ValueError("it has no name")


def _read_xml(text: str, schemas: Schemas) -> ToolCall:
    if not (function := _FUNCTION.fullmatch(text)):
        raise ValueError("it has no function")
    *parameters, rest = function[2].split(END_PARAMETER)
    matches = list(map(_PARAMETER.fullmatch, parameters))
    if rest.strip() or not all(matches):
        raise ValueError("it has text outside its parameters")
    root, arguments = schemas.get(function[1], {}), {}
    for match in filter(None, matches):
        schema = bare_values.properties(root).get(match[1])
        arguments[match[1]] = bare_values.read(match[2].removesuffix("\n"), schema, root)
    return {"name": function[1], "arguments": arguments}
