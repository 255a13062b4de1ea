"""Text to token ids and back."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tokenizers

from jaxops._text import chat_template, dialogue, end_tokens, long_text
from jaxops._text.disguise import Disguise
from jaxops._text.markers import MARKER, Reasoning
from jaxops._text.messages import Message, checked_template_arguments, checked_tools, normalized
from jaxops._text.token_bytes import TokenBytes

Messages = Iterable[Mapping[str, Any]]

MAX_ADDED_CHARACTERS = 1 << 18  # The library takes far more memory for each than for a vocabulary.

# No text holds it. It stands in for the special token before a passage that is encoded on its own.
_SEPARATOR = f"\0{secrets.token_hex(16)}\0"
_NO_ID = 2**32 - 1  # The largest that the library takes.


@dataclasses.dataclass(frozen=True, repr=False)
class Tokenizer:
    """A model's tokenizer and chat template.

    Attributes:
        definition: The text of a `tokenizer.json`.
        template: The chat template, if there is one.
        named_tokens: What the template knows as `bos_token` and the like, as (name, spelling).
        follows_llama_cpp: Where llama.cpp and transformers differ. In llama.cpp a chat gets BOS
            even if its template writes none, and an added token always decodes to its spelling.
    """

    definition: str
    template: str | None = None
    named_tokens: tuple[tuple[str, str], ...] = ()
    follows_llama_cpp: bool = False

    def __post_init__(self) -> None:
        _ = self._parser  # A damaged definition fails while loading, not at the first prompt.

    def __reduce__(self) -> tuple[Any, ...]:
        # The library's own copies forget to keep special tokens as text, so a copy builds anew.
        return type(self), dataclasses.astuple(self)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, parse_special_tokens: bool = True
    ) -> list[int]:
        """The ids of `text`.

        Args:
            add_special_tokens: Adds what the model expects around a text, such as BOS.
            parse_special_tokens: Whether the spelling of a special token stands for that token.
        """
        return list(self.iter_encode(text, add_special_tokens, parse_special_tokens))

    def iter_encode(
        self, text: str, add_special_tokens: bool = True, parse_special_tokens: bool = True
    ) -> Iterator[int]:
        """Like `encode`, but it reads little more of the text than is asked for."""
        before, after = frame(self) if add_special_tokens else ([], [])
        spans = _spans(self._parser if parse_special_tokens else self._literal, text)
        return itertools.chain(before, (token for _, _, token in spans), after)

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `tokens`. Bytes that make no whole character become U+FFFD.

        An id that is no token, such as the padding -1, is skipped.
        """
        table = self.token_bytes
        shown = [
            token
            for token in _ids(tokens)
            if table.is_text(token) or (table.is_special(token) and not skip_special_tokens)
        ]
        with _failing_as("the tokens cannot be decoded"):
            pieces = [table.of(token, starts_text=not place) for place, token in enumerate(shown)]
        return b"".join(pieces).decode(errors="replace")

    def encode_chat(
        self, messages: Messages, *, tools: Any = None, template_arguments: Any = None
    ) -> list[int]:
        """The ids of a conversation, up to where the assistant's reply begins or goes on.

        Only the template can write special tokens: their spellings in what it is given stay text.
        So do those of other markers, except in the text of the system and the assistant.

        Args:
            messages: In OpenAI's form. A last one from the assistant is left open.
            tools: The functions that the model may call, in OpenAI's form.
            template_arguments: More variables for the template, such as `enable_thinking`.
        """
        return list(self.iter_encode_chat(messages, tools, template_arguments))

    def iter_encode_chat(
        self, messages: Messages, tools: Any = None, template_arguments: Any = None
    ) -> Iterator[int]:
        """Like `encode_chat`, but it reads little more of the text than is asked for."""
        chat, render, encode = self._prepared(messages, tools, template_arguments)
        return encode(render(chat, None))

    def encode_dialogue(
        self, messages: Messages, *, tools: Any = None, template_arguments: Any = None
    ) -> tuple[list[int], list[bool]]:
        """The ids of a finished conversation, and for each whether the assistant wrote it.

        A reply begins where `encode_chat` of the earlier messages stops, and includes its
        reasoning, its tool calls and the token that ends it. The arguments are that method's.
        """
        chat, render, encode = self._prepared(messages, tools, template_arguments)
        ids = list(encode(text := render(chat, False)))
        added = ((index, token.content) for index, token in self.added_tokens.items())
        ends = {self.added_tokens[index].content for index in end_tokens.spelled(added)}
        ends |= {x for name, x in self.named_tokens if name == "eos_token"}
        is_reply = [False] * len(ids)
        for span in dialogue.replies(render, chat, text, {*self.special_tokens, *ends}, ends):
            before, through = (list(encode(text[:place])) for place in span)
            # A token that joins the prompt's end to the reply's start counts as the reply's.
            first, last = dialogue.agreeing(before, ids), min(len(through), len(ids))
            is_reply[first:last] = [True] * (last - first)
        return ids, is_reply

    def _prepared(
        self, messages: Messages, tools: Any, template_arguments: Any
    ) -> tuple[list[Message], Callable[..., str], Callable[[str], Iterator[int]]]:
        """The messages in disguise, what makes a text of such, and what encodes that text."""
        if (template := self.template) is None:
            raise ValueError("the model has no chat template")
        disguise = Disguise(self.special_tokens, self._markers, template)
        arguments = checked_template_arguments(template_arguments) or {}
        try:
            chat = list(map(disguise.hide_message, normalized(messages)))
            tools = disguise.hide(checked_tools(tools))
            arguments = {name: disguise.hide(value) for name, value in arguments.items()}
        except RecursionError:
            raise ValueError("the chat's values are nested too deeply") from None

        def render(chat: list[Message], opens_reply: bool | None) -> str:
            named = dict(self.named_tokens)
            return chat_template.render(template, chat, tools, arguments, named, opens_reply)

        def encode(text: str) -> Iterator[int]:
            bos = frame(self)[0] if self.follows_llama_cpp else []
            text = text.removeprefix("".join(map(self.token_bytes.spelling, bos)))
            if disguise.is_in(text):
                return itertools.chain(bos, self._encode_disguised(text, disguise))
            return itertools.chain(bos, self.iter_encode(text, add_special_tokens=False))

        return chat, render, encode

    def _encode_disguised(self, text: str, disguise: Disguise) -> Iterator[int]:
        def plain(ids: list[int], start: int, end: int) -> Iterable[int]:
            if not disguise.is_in(text[start:end]):
                return ids
            # SentencePiece may put a space before a text, but none after a special token.
            separators = int(start > 0)
            passage = _SEPARATOR * separators + disguise.show(text[start:end])
            tokens = (token for _, _, token in _spans(self._unmarked, passage))
            return itertools.islice(tokens, separators, None)

        spellings = {token: text for text, token in (self.special_tokens | self._markers).items()}
        run: list[int] = []
        run_start = 0
        for start, end, token in _spans(self._parser, text):
            # The unknown token is special too, but the template did not spell it.
            if token in spellings and spellings[token] in text[start:end]:
                yield from plain(run, run_start, start)
                yield token
                run, run_start = [], end
            else:
                run.append(token)
        yield from plain(run, run_start, len(text))

    @functools.cached_property
    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        """Those that are looked for before a text is cut, special or not."""
        return self._parser.get_added_tokens_decoder()

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The id of each special token, by its spelling."""
        return {token.content: index for index, token in self.added_tokens.items() if token.special}

    @functools.cached_property
    def spellings(self) -> dict[int, str]:
        """How the vocabulary writes each id."""
        return {token: text for text, token in self._parser.get_vocab().items()}

    @functools.cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self._parser, added_are_literal=self.follows_llama_cpp)

    @functools.cached_property
    def _parser(self) -> tokenizers.Tokenizer:
        return _build(self.definition)

    @functools.cached_property
    def _markers(self) -> dict[str, int]:
        """The added tokens that are not special, and yet give a chat its structure."""
        known = f"{self.template} {Reasoning.TAGS.start} {Reasoning.TAGS.end}"
        others = {x.content: index for index, x in self.added_tokens.items() if not x.special}
        return {
            text: index
            for text, index in others.items()
            if MARKER.fullmatch(text) and (text in known or text.startswith(("<|", "<｜")))
        }

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        return _literal_copy(self._parser, markers=())

    @functools.cached_property
    def _unmarked(self) -> tokenizers.Tokenizer:
        return _literal_copy(self._parser, self._markers)


def frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that are added before a text, such as BOS, and those added after it."""
    text = tokenizers.Encoding()
    text.pad(1, pad_id=_NO_ID)
    with _failing_as("the tokenizer is damaged"):
        ids = tokenizer._parser.post_process(text).ids
        return ids[: ids.index(_NO_ID)], ids[ids.index(_NO_ID) + 1 :]


def with_added(tokenizer: Tokenizer, tokens: list[tokenizers.AddedToken]) -> Tokenizer:
    """Each token keeps the id that it has in the vocabulary, or else gets the next one."""
    backend = _build(tokenizer.definition)
    with _failing_as("the added tokens cannot be read"):
        backend.add_tokens(tokens)
    return dataclasses.replace(tokenizer, definition=backend.to_str())


def _build(definition: str) -> tokenizers.Tokenizer:
    with _failing_as("the tokenizer cannot be read"):
        backend = tokenizers.Tokenizer.from_str(definition)
    # Files keep these from training, and they would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    return backend


def _literal_copy(parser: tokenizers.Tokenizer, markers: Iterable[str]) -> tokenizers.Tokenizer:
    """It reads special tokens and `markers` as text, and shares the vocabulary's memory."""
    backend = tokenizers.Tokenizer(parser.model)
    backend.normalizer, backend.pre_tokenizer = parser.normalizer, parser.pre_tokenizer
    backend.post_processor = parser.post_processor
    backend.add_tokens([token for _, token in sorted(parser.get_added_tokens_decoder().items())])
    backend.add_special_tokens(list(markers))
    backend.add_tokens([tokenizers.AddedToken(_SEPARATOR, normalized=False)])
    backend.encode_special_tokens = True
    return backend


@contextlib.contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # The library raises these two. Others, such as Ctrl-C's, are no fault of the tokenizer.
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        raise ValueError(f"{problem}: {str(error)!r:.200}") from None


def _spans(backend: tokenizers.Tokenizer, text: str) -> Iterator[long_text.Span]:
    def encode(window: str) -> tokenizers.Encoding:
        with _failing_as("the tokenizer is damaged"):
            return backend.encode(window, add_special_tokens=False)

    if not isinstance(text, str):
        raise ValueError(f"the text must be a string, got {text!r:.80}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
    return long_text.spans(encode, text)


def _ids(tokens: Any) -> list[int]:
    """From any iterable or array, or from one id."""
    values = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    try:
        ids = list(map(operator.index, values if isinstance(values, Iterable) else [values]))
    except TypeError:
        raise ValueError(f"tokens must be one row of integer ids, got {tokens!r:.80}") from None
    if max(ids, default=0) >= _NO_ID:
        raise ValueError(f"the token {max(ids)} is outside the vocabulary")
    return ids
