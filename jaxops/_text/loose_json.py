"""Turns the notations of calls that are nearly JSON into JSON."""

import json
import re

FENCE = '<|"|>'  # Around a string that has no escapes.

_WORDS = {"True": "true", "False": "false", "None": "null"}
# A string that is never closed takes the rest, so that no character is read more than twice.
_PIECE = re.compile(
    r"""
    <\|"\|> (?P<fenced> .*?) (?: <\|"\|> | \Z)
    | (?P<quote> ["']) (?P<quoted> (?: \\. | (?!(?P=quote)) .)*+) (?P=quote)?
    | (?P<function> [\w.:/-]{1,128}) \(
    | (?P<word> [^\s"'<()\[\]{},:=] [^"'<()\[\]{},:=]*) (?P<is_key> [:=])?
    | [()=]
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r'\\x[0-9a-fA-F]{2}|\\U[0-9a-fA-F]{8}|\\.|"', re.DOTALL)


def strict(text: str) -> str:
    """Keys need no quotes, values may be Python's, and `f(a=1)` is a name and arguments."""
    closings: list[str] = []  # For each parenthesis that is open.
    return _PIECE.sub(lambda match: _piece(match, closings), text)


def _piece(match: re.Match[str], closings: list[str]) -> str:
    if match["fenced"] is not None:
        return json.dumps(match["fenced"])
    if match["quote"]:
        return json.dumps(json.loads(f'"{_ESCAPE.sub(_escape, match["quoted"])}"', strict=False))
    if match["function"]:
        closings.append("}}")
        return f'{{"name": {json.dumps(match["function"])}, "arguments": {{'
    if word := (match["word"] or "").rstrip():
        return f"{json.dumps(word)}:" if match["is_key"] else _WORDS.get(word, word)
    if match[0] == "(":
        closings.append("]")
        return "["
    return ":" if match[0] == "=" else closings.pop() if closings else ")"


def _escape(match: re.Match[str]) -> str:
    """Python's, as JSON's. An unknown one keeps its backslash, as in Python."""
    text = match[0]
    if len(text) > 2:
        return json.dumps(text.encode().decode("unicode-escape"))[1:-1]
    if text in ('"', "\\'"):
        return json.dumps(text[-1])[1:-1]
    return text if text[1] in '"\\/bfnrtu' else f"\\{text}"
