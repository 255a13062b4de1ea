"""What a chat's prompt and settings say about the form of its reply."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._text.call_styles import Schemas, Style
from jaxops._text.markers import MESSAGE, Reasoning
from jaxops._text.tokenizer import Tokenizer

_LAST_TOKENS = 32  # They hold a template's opening tag and the space after it, even as bytes.


class Opening(NamedTuple):
    """How the prompt ends."""

    is_thinking: bool = False
    is_continued: bool = False
    reasoning: Reasoning = Reasoning.TAGS

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: Sequence[int], continued: str | None) -> "Opening":
        """`continued` is the text of a last message from the assistant."""
        tags, words = Reasoning.of(tokenizer.template or ""), (continued or "").strip()
        last = prompt[-_LAST_TOKENS - len(words.encode()) :]
        ending = tokenizer.decode(last, skip_special_tokens=False).rstrip().removesuffix(words)
        has_begun = ending.rstrip().endswith(tags.start) or words.startswith(tags.start)
        is_in_message = tags is Reasoning.HARMONY and ending.endswith(MESSAGE)
        return cls(has_begun and tags.end not in words, bool(continued) or is_in_message, tags)


@dataclasses.dataclass(frozen=True)
class ReplyForm:
    """Without a `style`, nothing in the reply is a call.

    Attributes:
        forced: The tools of which the reply must call one, if it must.
        is_parallel: Whether it may make several calls.
    """

    opening: Opening
    style: Style | None = None
    schemas: Schemas = dataclasses.field(default_factory=dict)
    forced: Sequence[str] = ()
    is_parallel: bool = True
