"""Renders chat templates. They come with a model, so they run in jinja's sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

# This block only marks the assistant's words for training.
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    return environment.from_string(
        _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1") + tag[3], template)
    )


def render(
    template: str, messages: Sequence[Mapping[str, Any]], named_tokens: Mapping[str, str]
) -> str:
    """The text of a conversation, up to where the assistant's reply begins."""
    try:
        return _compile(template).render(
            named_tokens, messages=messages, add_generation_prompt=True, tools=None, documents=None
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {error}") from None
