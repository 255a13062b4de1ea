"""Puts messages and tools as one template needs them, where OpenAI's form would fail or be lost."""

import collections
import re

from jaxops._text import call_styles
from jaxops._text.call_styles import Style
from jaxops._text.messages import Message, Tool

_SHORT_ID = re.compile("[0-9A-Za-z]{9}")


def messages_for(template: str, messages: list[Message]) -> list[Message]:
    style = call_styles.style_of(template)
    if not re.search("""['"]developer['"]""", template):
        messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
    if re.search(r"\.thinking\b", template):
        messages = [_with_thinking(message, style) for message in messages]
    if style is Style.HARMONY and any(len(x.get("tool_calls", ())) > 1 for x in messages):
        raise ValueError("the model's chat template takes only one tool call in a message")
    if re.search(r"\|\s*length != 9\b", template):
        messages = _with_short_ids(messages)
    if "tool_calls" not in template:
        messages = [_with_calls_as_text(message, style) for message in messages]
    return messages


def tools_for(template: str, tools: list[Tool] | None) -> list[Tool] | None:
    if not tools or call_styles.style_of(template) is not Style.HARMONY:
        return tools
    functions = (tool["function"] for tool in tools)  # It fails on one that has no description.
    described = (x | {"description": x.get("description", "")} for x in functions)
    return [{"type": "function", "function": function} for function in described]


def reopened(template: str, prompt: str) -> str:
    """One template ends the model's turn if it wrote text beside a call, and begins no other."""
    is_closed = call_styles.style_of(template) is Style.FENCED and prompt.endswith("<turn|>\n")
    return prompt + "<|turn>model\n" * is_closed


def _with_thinking(message: Message, style: Style | None) -> Message:
    if "thinking" in message or not (reasoning := message.get("reasoning")):
        return message
    if style is Style.HARMONY and "tool_calls" in message and message["content"]:
        # Its template takes text beside a call for reasoning, and refuses to have both.
        return message | {"thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
    return message | {"thinking": reasoning}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Of nine characters. A result that has none answers the earliest call that is waiting."""
    changed, count = [], 0
    waiting: collections.deque[str] = collections.deque()
    renamed: dict[str, str] = {}
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                given, count = str(call.get("id")), count + 1
                renamed[given] = given if _SHORT_ID.fullmatch(given) else f"call{count:05}"
                calls.append(call | {"id": renamed[given]})
            waiting = collections.deque(call["id"] for call in calls)
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            earliest = waiting.popleft()
            given = str(message.get("tool_call_id", ""))
            message = message | {"tool_call_id": renamed.get(given, given or earliest)}
        changed.append(message)
    return changed


def _with_calls_as_text(message: Message, style: Style | None) -> Message:
    """For a template that tells the model how to call, but expects its calls in the content."""
    if "tool_calls" not in message:
        return message
    calls = call_styles.written(style, [call["function"] for call in message["tool_calls"]])
    if calls is None:
        raise ValueError("the model's chat template leaves out the tool calls of the messages")
    return message | {"content": "\n".join(filter(None, [message["content"], calls]))}
