"""Messages and tools in OpenAI's form, checked and put in the form that chat templates read."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


def normalized(messages: Iterable[Any]) -> list[Message]:
    """Each has a text as its content, objects as its calls' arguments, and no None."""
    if not _is_list(messages):
        raise ValueError(f"messages must be a list of dicts, got {messages!r:.80}")
    return list(map(_message, messages))


def continued_text(messages: list[Message]) -> str | None:
    """How the reply begins, if the last message is the assistant's."""
    if not messages or messages[-1]["role"] != "assistant":
        return None
    if "tool_calls" in messages[-1]:
        raise ValueError("the last message calls a tool, so its result must follow")
    return messages[-1]["content"]


def checked_tools(tools: Any) -> list[Tool] | None:
    """Each as {"type": "function", "function": {"name", ...}}; None if there is none."""
    if tools is not None and not _is_list(tools):
        raise ValueError(f"tools must be a list of dicts, got {tools!r:.80}")
    by_name: dict[str, Tool] = {}
    for tool in tools or ():
        function = _function(tool, "a tool")
        name, schema = function["name"], function.get("parameters", {})
        if not _TOOL_NAME.fullmatch(name):
            raise ValueError(
                f"a tool's name must be 1 to 128 letters, digits and _-.:/, got {name!r:.80}"
            )
        if name in by_name:
            raise ValueError(f"two tools are called {name!r}")
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise ValueError(f"the parameters of {name!r} must be the JSON schema of an object")
        by_name[name] = {"type": "function", "function": _as_json(function, f"the tool {name!r}")}
    return list(by_name.values()) or None


def checked_template_arguments(given: Any) -> dict[str, Any] | None:
    if not isinstance(given, Mapping | None) or not all(isinstance(x, str) for x in given or ()):
        raise ValueError(f"template_arguments must map names to values, got {given!r:.80}")
    return _as_json(dict(given), "template_arguments") if given else None


def parse_json(text: str) -> Any:
    """Raises ValueError also for what could not be written again, such as NaN."""
    try:
        return _as_json(json.loads(text), "the text")
    except RecursionError:
        raise ValueError("the text is nested too deeply") from None


def arguments_of(given: Any) -> dict[str, Any]:
    """A call's, from an object or from its JSON."""
    try:
        arguments = parse_json(given.strip() or "{}") if isinstance(given, str) else given
    except ValueError:
        arguments = None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"a tool call's arguments must be a JSON object, got {given!r:.80}")
    return dict(arguments)


def _message(given: Any) -> Message:
    message = _present(given)
    if not isinstance(message.get("role"), str) or not {"content", "tool_calls"} & given.keys():
        raise ValueError(f"a message must have a 'role' and a 'content', got {given!r:.80}")
    message["content"] = _text(message.get("content", ""))
    if calls := message.pop("tool_calls", None):
        if not _is_list(calls):
            raise ValueError(f"tool_calls must be a list, got {calls!r:.80}")
        message["tool_calls"] = list(map(_call, calls))
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        message |= dict.fromkeys(["reasoning_content", "reasoning"], _text(reasoning))
    return message


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not _is_list(content):
        raise ValueError(f"a message's content must be text or a list, got {content!r:.80}")
    return "\n".join(map(_part, content))


def _part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"content of type {kind!r:.80} is not supported, only 'text'")
    raise ValueError(f"a part of a message must have a 'type' and a 'text', got {part!r:.80}")


def _call(given: Any) -> dict[str, Any]:
    function = _function(given, "a tool call")
    called = {"name": function["name"], "arguments": arguments_of(function.get("arguments", {}))}
    identity = {"id": given["id"]} if given.get("id") is not None else {}
    return identity | {"type": "function", "function": called}


def _function(given: Any, what: str) -> dict[str, Any]:
    """It may come without OpenAI's wrapping."""
    outer = _present(given)
    if (kind := outer.pop("type", "function")) != "function":
        raise ValueError(f"{what} of type {kind!r:.80} is not supported, only 'function'")
    function = _present(outer.get("function", outer))
    if not isinstance(function.get("name"), str):
        raise ValueError(f"{what} must be a dict with a function's 'name', got {given!r:.80}")
    return function


def _present(given: Any) -> dict[str, Any]:
    items = given.items() if isinstance(given, Mapping) else ()
    return {key: value for key, value in items if value is not None}


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _as_json(value: Any, what: str) -> Any:
    """A copy, of JSON's own types."""
    try:
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{what} cannot be written as JSON: {error}") from None
