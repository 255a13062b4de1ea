"""Finds what the assistant wrote in the text of a finished dialogue.

A template may write a message differently once others follow it, so the text is not simply each
prompt and then its reply. Marks at the ends of the messages show where those are in both.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence

from jaxops._text.messages import Message

Render = Callable[[list[Message], bool], str]  # True adds the opening of the assistant's turn.


def replies(
    render: Render, chat: list[Message], text: str, special: Collection[str], ends: Collection[str]
) -> Iterator[tuple[int, int]]:
    """Spans of `text`, each from where a prompt would stop to the end of the turn's last token.

    Args:
        special: The spellings of the tokens that only the template can write.
        ends: Those of the tokens that end a turn.
    """
    turns = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
    stem = f"{secrets.randbits(96):030}"  # Digits pass unchanged through a template's filters.
    marks = re.compile(stem + r"(\d{10})")
    marked = [_marked(message, f"{stem}{i:010}") for i, message in enumerate(chat)]
    first, *rest = marks.split(render(marked, False))
    places, plain = {}, first
    for index, passage in zip(rest[::2], rest[1::2], strict=True):
        places[int(index)] = len(plain)
        plain += passage
    if plain != text:
        raise ValueError("the chat template rewrites these messages, so no reply can be found")

    closer, ender = re.compile(rf"\s*(?:{_any_of(special)})"), re.compile(_any_of(ends))
    for turn in turns:
        *before, opening = marks.split(render(marked[:turn], True))
        after = places.get(int(before[-1]), 0) if before else 0
        if turn in places:
            end = places[turn]
            end = found.end() if (found := closer.match(text, end)) else end
        else:
            passed = after + agreeing(opening, text[after:])  # The turn before it has an end too.
            if not (found := ender.search(text, passed, _next(places, turn, text))):
                raise ValueError(f"the chat template leaves out message {turn}, or does not end it")
            end = found.end()
        yield after + _opening_length(opening, text[after:end], special), end


def agreeing(start: Sequence[object], whole: Sequence[object]) -> int:
    """The length of their common beginning."""
    return next((i for i, x in enumerate(start) if i == len(whole) or whole[i] != x), len(start))


def _opening_length(opening: str, text: str, special: Collection[str]) -> int:
    """How much of `text` stands for a prompt's `opening`, which may be written otherwise there."""
    if text.startswith(opening):
        return len(opening)
    header = opening[max([0, *map(opening.rfind, special)]) :]
    if header in text:
        return text.index(header) + len(header)
    # It goes on with something such as <think>, which only happens to begin as the reply does.
    return len(re.sub(r"<[^<>\s]*\Z", "", opening[: agreeing(opening, text)]))


def _marked(message: Message, mark: str) -> Message:
    """Calls follow the content, and the template may trim it."""
    if "tool_calls" in message or message["role"] in ("system", "developer"):
        return message
    content = message["content"]
    kept = content.rstrip() or content
    return message | {"content": kept + mark + content[len(kept) :]}


def _any_of(spellings: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _next(places: dict[int, int], turn: int, text: str) -> int:
    return min((place for index, place in places.items() if index > turn), default=len(text))
