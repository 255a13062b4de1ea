"""The grammar of a chat's reply: the end of its reasoning, then tool calls or an answer."""

import json
from typing import Any

from jaxops._text import bare_values, grammar
from jaxops._text.call_styles import CALL, END_CALL, END_PARAMETER, END_THINK, Style
from jaxops._text.reply_form import ReplyForm
from jaxops._text.tokenizer import Tokenizer

_COMBINED = {"allOf", "anyOf", "oneOf", "$ref"}
_ANY = "/(?s:.*)/"


def definition(form: ReplyForm, answer: str | None, tokenizer: Tokenizer) -> str | None:
    """In Lark, as `answer` is, which a reply that calls no tool must match."""
    if not form.forced and (answer is None or not (form.style or form.opening.is_thinking)):
        return answer
    lark = _Lark(tokenizer)
    choices = [lark.include(answer)] if answer is not None and not form.forced else []
    choices += [_calls(lark, form)] if form.style else []
    reasoning = f"{lark.text_to(END_THINK)} /\\n{{1,2}}/? " if form.opening.is_thinking else ""
    return lark.finished(f"{reasoning}({' | '.join(choices)})")


class _Lark:
    """Each method gives a part of a rule, and keeps what that refers to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = {token.content: index for index, token in tokenizer.added_tokens.items()}
        self._rules: dict[str, None] = {}
        self._size = 0

    def marker(self, spelling: str) -> str:
        return f"<[{self._added[spelling]}]>" if spelling in self._added else _literal(spelling)

    def text_to(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        name = f"to_{marker.strip('</>')}"
        if marker not in self._added:
            self._rules[f"{name}[lazy]: {_ANY} {_literal(marker)}"] = None
            return name
        self._rules[f"{name.upper()}: {_ANY} & ~({_ANY} {_literal(marker)} {_ANY})"] = None
        return f"{name.upper()} {self.marker(marker)}"

    def json(self, schema: Any) -> str:
        return self.include(grammar.definition(json_schema=schema))

    def include(self, definition: str) -> str:
        self._size += len(definition)
        if self._size > grammar.MAX_CHARACTERS:
            raise ValueError(f"the schemas have over {grammar.MAX_CHARACTERS} characters together")
        return self.rule(f"%lark {{\n{definition}\n}}")

    def rule(self, body: str) -> str:
        name = f"rule{len(self._rules)}"
        self._rules[f"{name}: {body}"] = None
        return name

    def finished(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])


def _calls(lark: _Lark, form: ReplyForm) -> str:
    bodies = (_call(lark, form, name) for name in form.forced or form.schemas)
    call = lark.rule(" | ".join(bodies))
    if form.style is Style.LLAMA:  # Its templates take one call in a message.
        return call
    call = lark.rule(rf'{lark.marker(CALL)} "\n" {call} "\n" {lark.marker(END_CALL)}')
    return rf'{call} ("\n" {call})*' if form.is_parallel else call


def _call(lark: _Lark, form: ReplyForm, name: str) -> str:
    schema = form.schemas[name]
    if form.style is Style.XML:
        opening = _literal(f"<function={name}>\n")
        return f'{opening} {_parameters(lark, name, schema)} "</function>"'
    # A function takes no arguments but those that it lists.
    is_closed = "properties" in schema and _COMBINED.isdisjoint(schema)
    defaults = {"type": "object"} | ({"additionalProperties": False} if is_closed else {})
    key = "arguments" if form.style is Style.HERMES else "parameters"
    opening = _literal(f'{{"name": "{name}", "{key}": ')
    return f'{opening} {lark.json(defaults | schema)} "}}"'


def _parameters(lark: _Lark, name: str, root: dict[str, Any]) -> str:
    properties, required = bare_values.properties(root), root.get("required", [])
    is_listed = isinstance(required, list) and all(str(key) in properties for key in required)
    if not is_listed or _COMBINED & root.keys() or any({">", "\n"} & {*key} for key in properties):
        raise ValueError(f"for this model, the schema of {name!r} must list plain `properties`")
    parts = []
    for key, schema in properties.items():
        opening = _literal(f"<parameter={key}>\n")
        parts.append(
            rf'({opening} {_value(lark, schema, root)} "\n")' + "?" * (key not in required)
        )
    return " ".join(parts)


def _value(lark: _Lark, schema: Any, root: dict[str, Any]) -> str:
    """With its closing tag."""
    if bare_values.takes_any_text(schema, root):
        return lark.text_to(END_PARAMETER)
    if choices := bare_values.choices(schema, root):
        value = " | ".join(_literal(f"{text}\n") for text in choices)
    else:  # A string with rules keeps its quotes, within which llguidance knows how to apply them.
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        value = lark.json(shared | {"allOf": [schema]}) + r' "\n"'
    return f"({value}) {lark.marker(END_PARAMETER)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
