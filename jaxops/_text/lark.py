"""Builds a grammar in Lark, rule by rule."""

import json
from typing import Any

from jaxops._text import grammar
from jaxops._text.markers import MARKER
from jaxops._text.tokenizer import Tokenizer

_ANY = "/(?s:.*)/"


class Lark:
    """Each method gives a part of a rule, and keeps what that refers to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = {token.content: index for index, token in tokenizer.added_tokens.items()}
        self._rules: dict[str, None] = {}
        self._size = 0

    def marked(self, text: str) -> str:
        """Just `text`, in which a marker is its token, if it has one."""
        tokens = {x: f"<[{self._added[x]}]>" for x in MARKER.findall(text) if x in self._added}
        return " ".join(tokens.get(part) or literal(part) for part in MARKER.split(text) if part)

    def text_to(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        name = f"to_{marker.encode().hex()}"
        if marker not in self._added:
            self._rules[f"{name}[lazy]: {_ANY} {literal(marker)}"] = None
            return name
        self._rules[f"{name.upper()}: {_ANY} & ~({_ANY} {literal(marker)} {_ANY})"] = None
        return f"{name.upper()} {self.marked(marker)}"

    def json(self, schema: Any) -> str:
        return self.include(grammar.definition(json_schema=schema))

    def include(self, definition: str) -> str:
        return self.rule(f"%lark {{\n{definition}\n}}")

    def rule(self, body: str) -> str:
        self._size += len(body)
        if self._size > grammar.MAX_CHARACTERS:
            raise ValueError(f"the schemas have over {grammar.MAX_CHARACTERS} characters together")
        name = f"rule{len(self._rules)}"
        self._rules[f"{name}: {body}"] = None
        return name

    def finished(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
