"""What a chat's prompt and settings say about the form of its reply."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._text.call_styles import END_THINK, THINK, Schemas, Style
from jaxops._text.tokenizer import Tokenizer

_LAST_TOKENS = 16  # They hold a template's opening tag and the space after it, even as bytes.


class Opening(NamedTuple):
    """How the prompt ends."""

    is_thinking: bool = False
    is_continued: bool = False

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: Sequence[int], continued: str | None) -> "Opening":
        """`continued` is the text of a last message from the assistant."""
        if continued:
            return cls(continued.lstrip().startswith(THINK) and END_THINK not in continued, True)
        ending = tokenizer.decode(prompt[-_LAST_TOKENS:], skip_special_tokens=False)
        return cls(ending.rstrip().endswith(THINK))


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
