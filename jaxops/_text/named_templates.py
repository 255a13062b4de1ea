"""The chat formats that GGUF files give by llama.cpp's name for them, in place of a template."""

_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def _mistral(opening: str, closing: str, reply: str) -> str:
    """Before version 7, a system message is the first paragraph of an instruction."""
    return (
        "{% for message in messages %}"
        "{% if loop.first or loop.previtem.role not in ('system', 'user') %}"
        + opening
        + "{% endif %}{% if message.role == 'system' %}{{ message.content }}\n\n"
        "{% elif message.role == 'user' %}{{ message.content }}"
        + closing
        + "{% else %}"
        + reply
        + "</s>{% endif %}{% endfor %}"
    )


def _mistral_7(space: str) -> str:
    content = space + "{{ message.content }}"
    return (
        "{% for message in messages %}"
        "{% if message.role == 'system' %}[SYSTEM_PROMPT]" + content + "[/SYSTEM_PROMPT]"
        "{% elif message.role == 'user' %}[INST]" + content + "[/INST]"
        "{% else %}" + content + "</s>{% endif %}{% endfor %}"
    )


NAMED_TEMPLATES = {
    "chatml": _CHATML,
    "mistral-v1": _mistral(" [INST] ", " [/INST]", " {{ message.content }}"),
    "mistral-v3": _mistral("[INST] ", "[/INST]", " {{ message.content | trim }}"),
    "mistral-v3-tekken": _mistral("[INST]", "[/INST]", "{{ message.content }}"),
    "mistral-v7": _mistral_7(" "),
    "mistral-v7-tekken": _mistral_7(""),
}
