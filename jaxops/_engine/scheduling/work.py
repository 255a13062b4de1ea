"""What is scheduled: a job has sequences, and its turn in a step has a piece of each."""

import collections
import dataclasses
import hashlib
import math
from array import array
from typing import Generic, TypeVar

from jaxops._engine.scheduling.pool import NOWHERE

# The CPU's kernels have one arithmetic for a prompt and another for decoding. A token's bits are
# the same in any piece that starts on a page and has `_LEAST_PROMPT` tokens, and the same in any
# piece of up to `_MOST_REPLY`. Cutting by these rules makes a reply independent of its neighbours.
PAGE = 32
_LEAST_PROMPT, _MOST_REPLY = 17, 8


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclasses.dataclass(eq=False)
class Sequence:
    """A prompt with its reply so far, and its place in the cache.

    Attributes:
        tokens: Its owner appends to them.
        prompt_end: How many of them are read as a prompt.
        limit: The most that the cache will ever hold of it.
        holds_back: The last token of its prompt is not read with the others. A pair must read
            theirs together, and a scored sequence never does.
        held: How many the cache holds.
        pages: For each sliding window, and under 0 for layers without one.
        slot: Holds the recurrent state after `held` tokens.
        fork: Where it leaves a prefix that came up before, which may well come up again.
        latest_snapshot: The key of the last state that its reply left for others.
    """

    tokens: "array[int]"
    prompt_end: int
    limit: int
    holds_back: bool = False
    held: int = 0
    pages: dict[int, "array[int]"] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(lambda: array("i"))
    )
    slot: int = NOWHERE
    fork: int = 0
    latest_snapshot: bytes = b""
    _keys: list[bytes] = dataclasses.field(default_factory=list)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.held

    @property
    def last_cut(self) -> int:
        """Where the shortest last piece of its prompt would start."""
        return max(self.prompt_end - _LEAST_PROMPT, 0) // PAGE * PAGE

    def key(self, page: int) -> bytes:
        """Names a full page by all the tokens up to its end."""
        while (count := len(self._keys)) <= page:
            tokens = self.tokens[count * PAGE : (count + 1) * PAGE].tobytes()
            self._keys.append(hashlib.sha256(b"".join([*self._keys[-1:], tokens])).digest())
        return self._keys[page]

    def may_share(self, page: int) -> bool:
        """Not if it would pass for a page of a prompt, and end with the bits of decoding."""
        return not (self.holds_back and (page + 1) * PAGE == self.prompt_end + 1)

    def next_cut(self, budget: int, takes_snapshots: bool) -> int:
        """Where its next piece of at most `budget` tokens may end; `held` if nowhere."""
        if self.held >= self.prompt_end:  # It lost its pages, and reads its own reply again.
            return min(self.held + min(budget, _MOST_REPLY), len(self.tokens) - self.holds_back)
        stops = (self.fork, self.last_cut) if takes_snapshots else ()
        end = min((stop for stop in stops if stop > self.held), default=self.prompt_end)
        if end - self.held <= budget:
            return end
        return max(min((self.held + budget) // PAGE * PAGE, self.last_cut), self.held)


@dataclasses.dataclass(eq=False)
class Job:
    """One sequence, or two that get the same tokens, as with guidance.

    Attributes:
        is_scored: It draws nothing, and needs the logits after each token but the last.
        cached_tokens: How many of its first sequence were found in the cache when it first ran.
    """

    sequences: list[Sequence]
    is_scored: bool = False
    cached_tokens: int | None = None


@dataclasses.dataclass(eq=False)
class Piece:
    """Tokens that follow those that the cache holds of a sequence.

    Attributes:
        slots: Where the recurrent state goes: after each token, or only after the last.
    """

    sequence: Sequence
    ids: "array[int]"
    slots: list[int] = dataclasses.field(default_factory=list)


AnyJob = TypeVar("AnyJob", bound=Job)


@dataclasses.dataclass(eq=False)
class Turn(Generic[AnyJob]):
    """A job's part in one step.

    Attributes:
        draws: The most tokens that it draws; none if its pieces do not reach the end.
        is_tentative: Some of what it reads may be taken back.
        doubt_limit: As in `Batch`.
    """

    job: AnyJob
    pieces: list[Piece]
    draws: int
    is_tentative: bool = False
    doubt_limit: float = math.inf

    @property
    def is_decoding(self) -> bool:
        return bool(self.draws) and all(len(piece.ids) == 1 for piece in self.pieces)
