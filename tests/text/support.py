"""Small chat templates in each style of tool calls, and tokenizers that have them."""

import functools

import tokenizers

from jaxops._text.call_styles import Style
from jaxops._text.tokenizer import Tokenizer
from tests.models import scripted

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def _template(tool, call):
    return (
        "{{ bos_token }}{% for tool in tools or [] %}" + tool + "{% endfor %}{{ note }}"
        "{% for message in messages %}<|header|>{{ message.role }}:"
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>"
        "{% endif %}{{ message.content }}{% if 'tool_calls' in message %}"
        "{% for call in message.tool_calls | map(attribute='function') %}" + call + "{% endfor %}"
        "{% endif %}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|header|>assistant:{{ '<think>\n' if thinks }}{% endif %}"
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
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    ),
    Style.LLAMA: _template(
        "ipython {{ tool | tojson }}",
        '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}',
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
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]


@functools.cache
def tokenizer(style=Style.HERMES, markers="text", words=()):
    """`markers` are "text", "added" or "special". Each of `words` is one more token."""
    backend = scripted.byte_tokenizer()
    if markers != "text":
        backend.add_tokens(
            [tokenizers.AddedToken(x, special=markers == "special") for x in MARKERS]
        )
    backend.add_tokens(list(words))
    return Tokenizer(backend.to_str(), TEMPLATES[style], (("bos_token", "<|bos|>"),))


def written(style, name, **arguments):
    """A call, as the style's template writes it."""
    call = {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments}]}
    tokens = tokenizer(style).encode_chat([call, {"role": "tool", "content": ""}])
    return tokenizer(style).decode(tokens).removeprefix("assistant:").rpartition("tool:")[0]
