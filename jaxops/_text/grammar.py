"""Which tokens may come next, if a reply is to match a JSON schema, a pattern or a grammar."""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from jaxops._text import sandbox
from jaxops._text.tokenizer import Tokenizer

MAX_CHARACTERS = 1 << 18
_MAX_SECONDS = 1
# Left free, a model can write whitespace until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Or it would encode the text that must come next, and make control tokens of their spellings.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


def definition(
    json_schema: Mapping[str, Any] | None = None,
    regex: str | None = None,
    grammar: str | None = None,
) -> str:
    """The one of them that is given, in Lark. `grammar` is GBNF or Lark."""
    try:
        if json_schema is not None:
            text = json.dumps({"x-guidance": _SPACING, **json_schema})
        else:
            text = regex or grammar or ""
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, and the most is {MAX_CHARACTERS}")
        if json_schema is not None:
            return f"start: %json {text}"
        return any_to_lark(text) if regex is None else f"start: /{llguidance.regex_to_lark(text)}/"
    except Exception as error:  # The reader of GBNF raises no narrower kind.
        raise ValueError(_refusal(error)) from None


def _refusal(reason: object) -> str:
    return f"the schema, pattern or grammar cannot be used: {reason!s:.500}"


def _try_in_sandbox(definition: str) -> None:
    trial = sandbox.of("grammar_sandbox.py", needs="llguidance")
    if error := trial.ask(definition=definition, seconds=_MAX_SECONDS).get("error"):
        raise ValueError(_refusal(f"it is too deep or too complex ({error})"))


@functools.lru_cache(4)  # Making one takes about a second.
def _vocabulary(tokenizer: Tokenizer, size: int, end_tokens: tuple[int, ...]) -> Any:
    if not end_tokens:
        raise ValueError("the model has no end token, which a grammar needs")
    size = max(size, 1 + max(tokenizer.spellings))
    return llguidance.LLTokenizer(tokenizer.definition, n_vocab=size, eos_token=list(end_tokens))


class Matcher:
    """Follows one reply. Only one thread may use it at a time.

    Args:
        definition: In Lark.
        size: Of the model's vocabulary.
    """

    def __init__(
        self, definition: str, tokenizer: Tokenizer, size: int, end_tokens: tuple[int, ...]
    ) -> None:
        vocabulary = _vocabulary(tokenizer, size, end_tokens)
        _try_in_sandbox(definition := definition + _NO_FORCING)
        self._state = llguidance.LLMatcher(vocabulary, definition, log_level=0)
        self._mask_bytes = -(-size // 32) * 4
        self._state.compute_bitmask()  # Some faults show only now.
        if self._state.is_error():
            raise ValueError(_refusal(self._state.get_error()))

    def copy(self) -> Self:
        other = copy.copy(self)
        other._state = self._state.deep_copy()
        return other

    @property
    def is_complete(self) -> bool:
        """Whether the reply matches, and nothing can follow."""
        return self._state.is_stopped() and not self._state.is_error()

    def add(self, token: int) -> None:
        if not self._state.consume_token(token):
            raise ValueError(
                "the reply cannot go on: its grammar is too complex, or allows only banned tokens "
                f"({self._state.get_error():.200})"
            )

    def count_allowed(self, draft: Sequence[int]) -> int:
        """How many of these tokens could come next."""
        return self._state.validate_tokens(list(draft))

    def masks(self, draft: Sequence[int]) -> bytes:
        """A bit for each token that may come next; and the same after each token of `draft`."""
        masks = [self._state.compute_bitmask()]
        ahead = self._state.deep_copy() if draft else self._state
        for token in draft:
            ahead.consume_token(token)
            masks.append(ahead.compute_bitmask())
        return b"".join(mask[: self._mask_bytes] for mask in masks)
