"""Shows a reply as it is written, and how fast that was."""

import io
import sys
from collections.abc import Iterable


def show_reply(pieces: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has every character.
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)


def show_speed(stats: dict[str, float], has_draft: bool) -> None:
    parts = []
    for phase in "prompt", "decode":
        tokens, seconds = stats[f"{phase}_tokens"], stats[f"{phase}_seconds"]
        speed = f", {tokens / seconds:.1f} tokens/s" if seconds else ""
        parts.append(f"{phase}: {tokens} tokens{speed}")
    if has_draft:
        parts.append(f"drafted: {stats['drafted']} tokens, {stats['accepted']} accepted")
    print("; ".join(parts), file=sys.stderr)
