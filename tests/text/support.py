"""Small chat templates in each style of tool calls, and tokenizers that have them."""

import functools

import tokenizers

from jaxops._text.call_styles import Style, schemas_of
from jaxops._text.markers import Reasoning
from jaxops._text.reply_form import Opening, ReplyForm
from jaxops._text.tokenizer import Tokenizer
from tests.models import scripted

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
OWN_MARKERS = {
    Style.HARMONY: ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"],
    Style.FENCED: ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
    Style.PYTHON: ["<|tool_call_start|>", "<|tool_call_end|>"],
    Style.NAMED: ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    Style.OPEN_LIST: ["[TOOL_CALLS]"],
    Style.TAGGED_LIST: ["<TOOLCALL>", "</TOOLCALL>"],
}
ANALYSIS, FINAL, ASIDE = (f"<|channel|>{x}<|message|>" for x in ("analysis", "final", "commentary"))
NEXT = "<|end|><|start|>assistant"
TO_NOW = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>"
_FENCED_VALUE = (
    '{% macro value(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    "{% for k, v in x | dictsort %}{{ k }}:{{ value(v) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is sequence %}[{% for v in x %}{{ value(v) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)


def _listed(start, call, end):
    return f"{{{{ '{start}[' if loop.first else ', ' }}}}{call}{{{{ ']{end}' if loop.last }}}}"


def _template(tool, call, reasoning=Reasoning.TAGS):
    return (
        "{{ bos_token }}{% for tool in tools or [] %}" + tool + "{% endfor %}{{ note }}"
        "{% for message in messages %}<|header|>{{ message.role }}:"
        "{% if message.reasoning_content %}"
        + "{{ message.reasoning_content }}".join(reasoning.value)
        + "{% endif %}{{ message.content }}{% if 'tool_calls' in message %}"
        "{% for call in message.tool_calls | map(attribute='function') %}" + call + "{% endfor %}"
        "{% endif %}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|header|>assistant:"
        + f"{{{{ '{reasoning.start}\n' if thinks }}}}{{% endif %}}"
    )


TEMPLATES = {
    Style.HERMES: _template(
        "{{ tool | tojson }}",
        '<tool_call>\n{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}\n'
        "</tool_call>",
    ),
    Style.XML: _template(
        "{% for key, value in tool.function | items %}<{{ key }}>{{ value }}{% endfor %}",
        "<tool_call>\n<function={{ call.name }}>\n{% for key, value in call.arguments | items %}"
        "<parameter={{ key }}>\n{{ value | tojson if value is mapping else value }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>",
    ),
    Style.LLAMA: _template(
        "ipython {{ tool | tojson }}",
        '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}',
    ),
    Style.HARMONY: _template(
        "{{ tool | tojson }}",
        " to=functions.{{ call.name }}<|channel|>commentary json<|message|>"
        "{{ call.arguments | tojson }}",
        Reasoning.HARMONY,
    ),
    Style.FENCED: _FENCED_VALUE
    + _template(
        "{{ tool | tojson }}",
        "<|tool_call>call:{{ call.name }}{{ value(call.arguments) }}<tool_call|>",
        Reasoning.CHANNEL,
    ),
    Style.PYTHON: _template(
        "{{ tool | tojson }}",
        _listed(
            "<|tool_call_start|>",
            "{{ call.name }}({% for key, x in call.arguments | items %}{{ key }}="
            "{{ x | tojson if x is string else x }}{{ ', ' if not loop.last }}{% endfor %})",
            "<|tool_call_end|>",
        ),
    ),
    Style.NAMED: _template(
        "{{ tool | tojson }}", "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}"
    ),
    Style.OPEN_LIST: _template(
        "{{ tool | tojson }}", _listed("[TOOL_CALLS]", "{{ call | tojson }}", "")
    ),
    Style.TAGGED_LIST: _template(
        "{{ tool | tojson }}", _listed("<TOOLCALL>", "{{ call | tojson }}", "</TOOLCALL>")
    ),
}

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"$ref": "#/$defs/unit"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/unit"}},
        "rain": {"type": "boolean"},
    },
    "required": ["city"],
    "$defs": {"unit": {"enum": ["C", "1"]}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Now.", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "now", "description": ""}},
]


@functools.cache
def tokenizer(style=Style.HERMES, markers="text", words=()):
    """`markers` are "text", "added" or "special". Each of `words` is one more token."""
    backend = scripted.byte_tokenizer()
    if markers != "text":
        each = MARKERS + OWN_MARKERS.get(style, [])
        backend.add_tokens([tokenizers.AddedToken(x, special=markers == "special") for x in each])
    backend.add_tokens(list(words))
    return Tokenizer(backend.to_str(), TEMPLATES[style], (("bos_token", "<|bos|>"),))


def form_of(style, is_thinking=False, is_continued=False, **more):
    opening = Opening(is_thinking, is_continued, Reasoning.of(TEMPLATES[style]))
    return ReplyForm(opening, style, schemas_of(TOOLS), **more)


def written(style, name, times=1, **arguments):
    """A call, as the style's template writes it."""
    call = {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments}] * times}
    tokens = tokenizer(style).encode_chat([call, {"role": "tool", "content": ""}])
    text = tokenizer(style).decode(tokens).removeprefix("assistant:").rpartition("tool:")[0]
    return text.replace("</tool_call><tool_call>", "</tool_call>\n<tool_call>")
