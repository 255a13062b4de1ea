"""Text to token ids and back."""

import contextlib
import dataclasses
import functools
import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from jaxops._models import chat_template


@dataclasses.dataclass(frozen=True, repr=False)
class Tokenizer:
    """A model's tokenizer and chat template.

    Attributes:
        definition: The text of a `tokenizer.json`.
        template: The chat template, if there is one.
        named_tokens: What the template knows as `bos_token` and the like, as (name, spelling).
    """

    definition: str
    template: str | None = None
    named_tokens: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        _ = self._parser  # A damaged definition fails while loading, not at the first prompt.

    def encode(
        self, text: str, *, add_special_tokens: bool = True, parse_special_tokens: bool = True
    ) -> list[int]:
        """The ids of `text`.

        Args:
            add_special_tokens: Adds what the model expects around a text, such as BOS.
            parse_special_tokens: Whether the spelling of a special token stands for that token.
        """
        engine = self._parser if parse_special_tokens else self._literal
        return _encode(engine, text, add_special_tokens).ids

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `tokens`. Bytes that make no whole character become U+FFFD."""
        ids = [int(token) for token in tokens]
        with _failing_as("the tokens cannot be decoded"):
            return self._parser.decode(ids, skip_special_tokens)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of a conversation, up to where the assistant's reply begins.

        Only the template can write special tokens: their spellings in a message stay text.
        """
        if self.template is None:
            raise ValueError("the model has no chat template")
        disguise = _Disguise(self.special_tokens)
        text = chat_template.render(self.template, disguise.hide(messages), dict(self.named_tokens))
        # The template writes BOS itself, if the model wants one.
        encoding = _encode(self._parser, text, add_special_tokens=False)

        def plain(ids: list[int], passage: str) -> list[int]:
            shown = disguise.show(passage)
            if shown == passage:
                return ids
            return _encode(self._literal, shown, add_special_tokens=False).ids

        special = set(self.special_tokens.values())
        tokens: list[int] = []
        run: list[int] = []
        run_start = 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in special:
                tokens += [*plain(run, text[run_start:start]), token]
                run, run_start = [], end
            else:
                run.append(token)
        return tokens + plain(run, text[run_start:])

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The id of each special token, by its spelling."""
        added = self._parser.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    @functools.cached_property
    def spellings(self) -> dict[int, str]:
        """How the vocabulary writes each id."""
        return {token: text for text, token in self._parser.get_vocab().items()}

    @functools.cached_property
    def _parser(self) -> tokenizers.Tokenizer:
        return _build(self.definition, parses_special_tokens=True)

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        return _build(self.definition, parses_special_tokens=False)


def frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that are added before a text, such as BOS, and those added after it."""
    encoding = _encode(tokenizer._parser, "a", add_special_tokens=True)
    before = sum(itertools.takewhile(bool, encoding.special_tokens_mask))
    after = sum(encoding.special_tokens_mask) - before
    return encoding.ids[:before], encoding.ids[len(encoding.ids) - after :]


def _build(definition: str, parses_special_tokens: bool) -> tokenizers.Tokenizer:
    with _failing_as("the tokenizer cannot be read"):
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    # Files keep these from training, and they would silently change a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = not parses_special_tokens
    return tokenizer


@contextlib.contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library's panics are not even an Exception.
        raise ValueError(f"{problem}: {str(error)!r:.200}") from None


def _encode(engine: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
    with _failing_as("the tokenizer is damaged"):
        return engine.encode(text, add_special_tokens=add_special_tokens)


class _Disguise:
    """Swaps the spellings of special tokens for digits that no text holds, and back."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        # Digits pass unchanged through a template's filters.
        prefix = f"{secrets.randbits(96):030}"
        self._codes = {text: f"{prefix}{token:010}" for text, token in special_tokens.items()}
        self._spellings = {code: text for text, code in self._codes.items()}
        self._any_spelling = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")
        self._any_code = re.compile(prefix + r"\d{10}")

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._any_spelling.sub(lambda match: self._codes[match[0]], value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [self.hide(item) for item in value]
        return value

    def show(self, text: str) -> str:
        return self._any_code.sub(lambda match: self._spellings[match[0]], text)
