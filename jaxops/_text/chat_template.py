"""Renders chat templates. They come with a model, so they run in a sandbox, within limits."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from jaxops._text import sandbox, template_needs
from jaxops._text.messages import Message, Tool, continued_text
from jaxops._text.named_templates import NAMED_TEMPLATES

_MAX_SECONDS = 3
_SECONDS_PER_MESSAGE = 0.01  # On top. Some templates compare each message with every other.
_MAX_OWN_CHARACTERS = 1 << 20  # What a template may write beyond `_MAX_COPIES` of the messages.
_MAX_COPIES = 4


def render(
    template: str,
    messages: list[Message],
    tools: list[Tool] | None,
    arguments: Mapping[str, Any],
    named_tokens: Mapping[str, str],
    opens_reply: bool | None = None,
) -> str:
    """The text of a conversation, up to where the assistant's reply begins or goes on.

    Args:
        opens_reply: If given, every message is whole, and it says whether a new reply begins.
    """
    template = NAMED_TEMPLATES.get(template.strip(), template)
    start = continued_text(messages) if opens_reply is None else None
    opens_reply = start is None if opens_reply is None else opens_reply
    mark = f"{secrets.randbits(96):030}"
    messages = template_needs.messages_for(template, messages)
    tools = template_needs.tools_for(template, tools)
    if start is not None:  # The space shows whether the template trims the message.
        messages = [*messages[:-1], messages[-1] | {"content": f"{start}{mark} "}]
    given = {"messages": messages, "tools": tools, "add_generation_prompt": opens_reply}
    if taken := sorted(arguments.keys() & {*given, *named_tokens}):
        raise ValueError(f"template_arguments cannot replace {taken[0]!r}")

    text = _run(template, {"documents": None, **arguments, **named_tokens, **given})
    _check_nothing_is_left_out(template, messages, tools or [], text)
    if start is None:
        return template_needs.reopened(template, text) if opens_reply else text
    before, found, after = text.rpartition(mark)
    if not found:
        raise ValueError("the chat template leaves out the last message, so it cannot be continued")
    return before if after.startswith(" ") or not start.strip() else before.rstrip()


def _run(template: str, variables: Mapping[str, Any]) -> str:
    answer = _sandbox().ask(
        template=template,
        variables=variables,
        seconds=_MAX_SECONDS + _SECONDS_PER_MESSAGE * len(variables["messages"]),
        characters=_MAX_OWN_CHARACTERS + _MAX_COPIES * len(json.dumps(variables)),
    )
    if "error" in answer:
        raise ValueError(f"the chat template failed: {answer['error']}")
    return answer["text"]


def _check_nothing_is_left_out(
    template: str, messages: list[Message], tools: list[Tool], text: str
) -> None:
    if "messages" not in template and any(message["content"] for message in messages):
        raise ValueError(
            f"the chat template {template!r:.80} leaves out the messages. If it is a template's "
            f"name, only these are supported: {', '.join(NAMED_TEMPLATES)}"
        )
    if any("tools" not in template or tool["function"]["name"] not in text for tool in tools):
        raise ValueError("the model's chat template leaves out the tools, so it cannot call them")


def prepare() -> None:
    """Has the sandbox start while the caller does other work."""
    _sandbox().prepare()


def _sandbox() -> sandbox.Sandbox:
    return sandbox.of("template_sandbox.py", needs="jinja2")
