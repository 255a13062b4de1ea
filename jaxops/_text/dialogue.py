"""Finds what the assistant wrote in the text of a finished dialogue.

A template may write a message differently once others follow it, so the text is not simply each
prompt and then its reply. Marks after each content, and after the name in each call, show where
those are in both.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence

from jaxops._text.messages import Message

Render = Callable[[list[Message], bool], str]  # True adds the opening of the assistant's turn.
_CONTENT = 0  # A message's other parts are its calls.


def replies(
    render: Render, chat: list[Message], text: str, special: Collection[str], ends: Collection[str]
) -> Iterator[tuple[int, int]]:
    """Spans of `text`, each from where a prompt would stop to the end of the turn's last token.

    Args:
        special: The spellings of the tokens that only the template can write.
        ends: Those of the tokens that end a turn.
    """
    stem = f"{secrets.randbits(96):030}"  # Digits pass unchanged through a template's filters.
    marked = [_marked(message, f"{stem}{turn:010}") for turn, message in enumerate(chat)]
    plain, places = _unmarked(render(marked, False), stem)
    if plain != text:
        raise ValueError("the chat template rewrites these messages, so no reply can be found")
    closer, ender = re.compile(rf"\s*(?:{_any_of(special)})"), re.compile(_any_of(ends))

    def closed(place: int) -> int:
        return found.end() if (found := closer.match(text, place)) else place

    def content_alone(turn: int) -> tuple[int, int]:
        place, content = places[turn, _CONTENT][0], chat[turn]["content"].strip()
        if not text.endswith(content, 0, place):
            raise ValueError(f"the chat template rewrites message {turn}")
        return place - len(content), closed(place)

    def end_of(turn: int) -> int:
        calls = [
            found[0] for (of, part), found in places.items() if of == turn and part != _CONTENT
        ]
        if "tool_calls" not in chat[turn] and (turn, _CONTENT) in places:
            return closed(places[turn, _CONTENT][0])
        later = (found[0] for (of, _), found in places.items() if of > turn)
        if calls and (end := ender.search(text, max(calls), min(later, default=len(text)))):
            return end.end()
        raise ValueError(f"the chat template leaves out message {turn}, or does not end it")

    for turn in (i for i, message in enumerate(chat) if message["role"] == "assistant"):
        end = end_of(turn)
        if turn > 0:
            prompt, earlier = _unmarked(render(marked[:turn], True), stem)
            shared = (
                x for key in earlier for x in zip(earlier[key], places.get(key, ()), strict=False)
            )
            in_prompt, after = max(shared, default=(0, 0))
            yield after + _opening_length(prompt[in_prompt:], text[after:end], special), end
        elif "tool_calls" in chat[turn]:
            raise ValueError("a dialogue cannot begin with a tool call")
        # No prompt leads to a first message, and Gemma 4 puts a content after its calls' results.
        if turn == 0 or places.get((turn, _CONTENT), [0])[0] > end:
            yield content_alone(turn)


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
    if message["role"] in ("system", "developer"):
        return message
    content, calls = message["content"], []
    for part, call in enumerate(message.get("tool_calls", ()), _CONTENT + 1):
        name = f"{call['function']['name']}{mark}{part:05}"
        calls.append(call | {"function": call["function"] | {"name": name}})
    if calls:
        message = message | {"tool_calls": calls}
        if not content.strip():  # A template may ask whether there is any.
            return message
    kept = content.rstrip() or content  # It may also trim it.
    return message | {"content": f"{kept}{mark}{_CONTENT:05}{content[len(kept) :]}"}


def _unmarked(text: str, stem: str) -> tuple[str, dict[tuple[int, int], list[int]]]:
    """The text without its marks, and where those of each turn and part were."""
    plain, *rest = re.split(stem + r"(\d{10})(\d{5})", text)
    places: dict[tuple[int, int], list[int]] = {}
    for turn, part, passage in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        places.setdefault((int(turn), int(part)), []).append(len(plain))
        plain += passage
    return plain, places


def _any_of(spellings: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
