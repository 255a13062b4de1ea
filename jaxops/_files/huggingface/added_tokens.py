"""The tokens that a folder lists outside `tokenizer.json`, which transformers adds to it."""

from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken

from jaxops._files.fields import Fields
from jaxops._text.tokenizer import MAX_ADDED_CHARACTERS, Tokenizer, with_added

_NUMBERED = "added_tokens_decoder"
_LISTS = "additional_special_tokens", "extra_special_tokens"
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


class Lists(NamedTuple):
    numbered: dict[int, AddedToken]
    special: list[AddedToken]  # They come without ids, and include the named ones.
    named: dict[str, str]  # The spellings of `bos_token` and the like.
    is_older: bool  # Its numbered tokens have no flags of their own, so `tokenizer.json`'s count.


def read(folder: Path, settings: Fields) -> Lists:
    is_older = settings.get(_NUMBERED) is None
    values = settings.values
    if is_older:
        values = values | Fields.read(folder / "special_tokens_map.json", optional=True).values
    entries = {name: value for name, value in values.items() if name.endswith("_token")}
    unnamed = []
    for group in map(values.get, _LISTS):
        entries |= group if isinstance(group, dict) else {}
        unnamed += group if isinstance(group, list) else []
    named = {name: token for name, entry in entries.items() if (token := _token(entry, True))}
    special = [*named.values(), *filter(None, (_token(entry, True) for entry in unnamed))]
    numbered = _older_numbered(folder, special) if is_older else _numbered(settings)
    spellings = {name: token.content for name, token in named.items()}
    return Lists(numbered, special, spellings, is_older)


def added_to(tokenizer: Tokenizer, lists: Lists) -> Tokenizer:
    known = {token.content: token for token in tokenizer.added_tokens.values()}
    wanted = {token.content: token for _, token in sorted(lists.numbered.items())}
    wanted = wanted | known if lists.is_older else known | wanted
    named = set(lists.named.values())
    for token in lists.special:
        listed = wanted.setdefault(token.content, token)
        if token.content in named:
            wanted[token.content] = AddedToken(token.content, **_flags(listed) | {"special": True})
    changes = [
        token
        for text, token in wanted.items()
        if text not in known or _flags(token) != _flags(known[text])
    ]
    if not changes:
        return tokenizer
    if sum(len(token.content) for token in changes) > MAX_ADDED_CHARACTERS:
        raise ValueError(f"the added tokens have over {MAX_ADDED_CHARACTERS} characters in all")
    tokenizer = with_added(tokenizer, changes)
    ids = {token.content: index for index, token in tokenizer.added_tokens.items()}
    for index, token in lists.numbered.items():
        if token.content not in known and ids.get(token.content) != index:
            raise ValueError(
                f"the added token {token.content!r:.80} is listed with the id {index!s:.20}, but "
                f"in tokenizer.json it would be {ids.get(token.content)}"
            )
    return tokenizer


def _numbered(settings: Fields) -> dict[int, AddedToken]:
    numbered = {}
    for index, entry in settings.section(_NUMBERED).values.items():
        if not (index.isdecimal() and len(index) < 10 and (token := _token(entry))):
            settings.refuse(_NUMBERED, "tokens by their ids")
        numbered[int(index)] = token
    return numbered


def _older_numbered(folder: Path, special: list[AddedToken]) -> dict[int, AddedToken]:
    ids = Fields.read(folder / "added_tokens.json", optional=True)
    spellings = {token.content for token in special}
    tokens = {ids.count(text, least=0): _token(text, text in spellings) for text in ids.values}
    return {index: token for index, token in tokens.items() if token}


def _token(entry: Any, special: bool = False) -> AddedToken | None:
    """An entry is a spelling, or an object that holds one beside its flags."""
    entry = entry if isinstance(entry, dict) else {"content": entry}
    if not isinstance(text := entry.get("content"), str) or not text:
        return None
    flags = {name: entry[name] for name in _FLAGS if isinstance(entry.get(name), bool)}
    flags["special"] = special or flags.get("special", False)
    flags.setdefault("normalized", not flags["special"])
    return AddedToken(text.encode(errors="replace").decode(), **flags)


def _flags(token: AddedToken) -> dict[str, bool]:
    return {name: getattr(token, name) for name in _FLAGS}
