"""Tokenises a text of any length in little memory, to the tokens that one call would give.

The `tokenizers` library takes hundreds of bytes for each character, and aborts the process if it
gets none. So it is shown one window at a time. A window's tokens can be wrong near its ends, so
windows overlap, and one takes over from another only where the two agree.
"""

import bisect
import re
from collections.abc import Callable, Iterator

import tokenizers

Span = tuple[int, int, int]  # Where a token starts and ends in the text, and its id.

WINDOW = 1 << 16
_OVERLAP = 1 << 12
_MAX_SHIFTS = 64
_MAX_SPACES = 1 << 18
_SPACES = re.compile(r"\s*\S?")


def spans(encode: Callable[[str], tokenizers.Encoding], text: str) -> Iterator[Span]:
    def read(start: int, size: int) -> tuple[list[Span], int]:
        # How a run of spaces is cut depends on how it ends.
        spaces = _SPACES.match(text, start + size, start + size + _MAX_SPACES)
        end = spaces.end() if spaces else len(text)
        encoding = encode(text[start:end])
        pairs = zip(encoding.offsets, encoding.ids, strict=True)
        return [(start + first, start + last, token) for (first, last), token in pairs], end

    start = done = 0
    window, end = read(start, WINDOW)
    while end < len(text):
        seam = end - _OVERLAP * 3 // 4, end - _OVERLAP // 4
        expected = _between(window, *seam)
        for restart in _restarts(window, end - _OVERLAP) if expected else ():
            following, following_end = read(restart, WINDOW)
            if _between(following, *seam) == expected:
                yield from _between(window, done, seam[0])
                window, start, end, done = following, restart, following_end, seam[0]
                break
        else:
            window, end = read(start, 2 * (end - start))
    yield from _between(window, done, len(text) + 1)


def _between(window: list[Span], start: int, end: int) -> list[Span]:
    return window[bisect.bisect_left(window, (start,)) : bisect.bisect_left(window, (end,))]


def _restarts(window: list[Span], near: int) -> range:
    """The start of a token nearly always does, but a long run of digits may be out of step."""
    first = window[bisect.bisect_left(window, (near,))][0]
    return range(first, first + _MAX_SHIFTS)
