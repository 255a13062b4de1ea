"""Shows a reply as it is written, and on stderr how that went."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxops._engine.reply import Completion
    from jaxops._models import Model


def note(line: str, end: str = "\n") -> None:
    """A stderr that cannot be written is no reason to lose a reply."""
    with contextlib.suppress(OSError):
        print(line, end=end, file=sys.stderr, flush=True)


def report(problem: object, kind: str = "error") -> None:
    note(f"jaxops: {kind}: {problem}".replace("\n", " "))


class Reasoning:
    """Shows a reply's reasoning on stderr."""

    def __init__(self) -> None:
        self._is_open = False

    def show(self, piece: str) -> None:
        self._is_open = True
        note(piece, end="")

    def before(self, pieces: Iterable[str]) -> Iterator[str]:
        """The pieces of the reply's text, which a blank line parts from any reasoning."""
        for piece in itertools.chain(pieces, [""]):
            if self._is_open:
                self._is_open = False
                note("\n")
            yield piece


def show_reply(pieces: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has every character.
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)


def show_ending(completion: "Completion", model: "Model", settings: Mapping[str, Any]) -> None:
    """What cut the reply, if anything did, and its speed."""
    if completion.finish_reason == "length":
        note(_why_cut(len(completion.tokens), model, settings))
    note(_speed(completion.stats, has_draft="draft" in settings))


def _why_cut(tokens: int, model: "Model", settings: Mapping[str, Any]) -> str:
    if tokens >= settings["max_new_tokens"]:
        return f"The reply was cut at {tokens} tokens; -n sets that limit, and -n -1 lifts it."
    size = settings.get("context_size") or model.config.context_size
    return f"The reply was cut by the context size of {size} tokens, not by -n; -c sets that size."


def _speed(stats: dict[str, float], has_draft: bool) -> str:
    parts = []
    for phase in "prompt", "decode":
        tokens, seconds = stats[f"{phase}_tokens"], stats[f"{phase}_seconds"]
        tokens -= stats["cached_tokens"] * (phase == "prompt")
        speed = f", {tokens / seconds:.1f} tokens/s" if seconds else ""
        parts.append(f"{phase}: {tokens} tokens{speed}")
    if has_draft:
        parts.append(f"drafted: {stats['drafted']} tokens, {stats['accepted']} accepted")
    return "; ".join(parts)
