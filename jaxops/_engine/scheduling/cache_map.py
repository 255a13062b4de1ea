"""Which sequence lies where in the cache, and which prefixes can be used again."""

import dataclasses

from jaxops._engine.scheduling.pool import NOWHERE, Pool
from jaxops._engine.scheduling.work import PAGE, Piece, Sequence, Turn, pages_for

_SPARE_SLOTS = 4  # So that even one sequence can leave snapshots.


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The sizes of a cache, and of one step.

    Attributes:
        rows: The most sequences that run at once.
        pages: For layers that see every token. They are counted even if there is no such layer.
        longest: The most pages of one sequence.
        windows: Those of the layers that see only so many.
        is_recurrent: Whether some layers keep a state, in a slot, instead of pages.
        chunk: The most tokens of prompts in a step.
        checked: The most tokens in a step that checks drafts.
    """

    rows: int
    pages: int
    longest: int
    windows: tuple[int, ...] = ()
    is_recurrent: bool = False
    chunk: int = 256
    checked: int = 0

    def pages_of(self, window: int) -> int:
        enough = self.rows * (pages_for(window) + 3) + pages_for(self.chunk)
        return min(enough, self.pages) if window else self.pages

    @property
    def slots(self) -> int:
        """A step may need one to read and one to write for each row. The rest hold snapshots."""
        return (self.rows + max(self.rows, self.checked) + _SPARE_SLOTS) * self.is_recurrent


def _first_page(window: int, held: int) -> int:
    """The first that the token after `held` others sees."""
    return max(held + 1 - window, 0) // PAGE if window else 0


class CacheMap:
    """Full pages are published under their keys, and so is a *snapshot*: the recurrent state at a
    page's end. A prefix can be reused if it has all the pages that the next token sees, and that.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pools = {window: Pool(capacity.pages_of(window)) for window in (0, *capacity.windows)}
        self.slots = Pool(capacity.slots)

    def grow(self, capacity: Capacity) -> None:
        self.capacity = capacity
        for window, pool in self.pools.items():
            pool.size = capacity.pages_of(window)

    def count_seen(self, sequence: Sequence) -> int:
        """How many pages of its prompt are here, of those that it could do without reading."""
        seen = 0
        while seen * PAGE < sequence.last_cut and sequence.key(seen) in self.pools[0].by_key:
            seen += 1
        return seen

    def reuse(self, sequence: Sequence) -> None:
        """Starts an empty sequence from the longest prefix of its prompt that is here."""
        seen = self.count_seen(sequence)
        count = next((n for n in range(seen, 0, -1) if self._can_resume(sequence, n)), 0)
        sequence.held, sequence.fork = count * PAGE, seen * PAGE
        for window, pool in self.pools.items():
            first = _first_page(window, sequence.held)
            shared = (pool.share(pool.by_key[sequence.key(page)]) for page in range(first, count))
            sequence.pages[window].extend([*[NOWHERE] * first, *shared])
        if count and self.capacity.is_recurrent:
            sequence.slot = self.slots.share(self.slots.by_key[sequence.key(count - 1)])

    def _can_resume(self, sequence: Sequence, pages: int) -> bool:
        if self.capacity.is_recurrent and sequence.key(pages - 1) not in self.slots.by_key:
            return False
        return all(
            sequence.key(page) in self.pools[window].by_key
            for window in self.capacity.windows
            for page in range(_first_page(window, pages * PAGE), pages)
        )

    def release(self, sequence: Sequence) -> None:
        for window, pages in sequence.pages.items():
            for page in reversed(pages):  # The beginning is the likeliest to be wanted again.
                self.pools[window].release(page)
        self.slots.release(sequence.slot)
        sequence.pages.clear()
        sequence.held, sequence.slot = 0, NOWHERE

    def reserve(self, turn: Turn, more: int = 0) -> bool:
        """Takes the pages for its pieces, each with `more` tokens, if there are enough."""
        missing = {
            window: [
                x.sequence.pages[window]
                for x in turn.pieces
                for _ in range(
                    len(x.sequence.pages[window]), pages_for(x.sequence.held + len(x.ids) + more)
                )
            ]
            for window in self.pools
        }
        if any(len(missing[window]) > pool.available for window, pool in self.pools.items()):
            return False
        for window, pool in self.pools.items():
            for pages in missing[window]:
                pages.append(pool.take())
        return True

    def stretch(self, turn: Turn, more: int) -> int:
        """Reserves up to `more` tokens after each piece, and returns how many."""
        return next(count for count in range(more, -1, -1) if self.reserve(turn, count))

    def steps_to_snapshot(self, turn: Turn) -> int:
        """A run of decoding steps must end there, since it keeps only its last state."""
        return PAGE - turn.pieces[0].sequence.held % PAGE if self.capacity.is_recurrent else PAGE

    def give_slots(self, turn: Turn, after_each_token: bool) -> None:
        for piece in turn.pieces if self.capacity.is_recurrent else ():
            own = piece.sequence.slot
            if self.slots.is_writable(own) and not turn.is_tentative:
                piece.slots = [self.slots.share(own)]
            else:
                piece.slots = [
                    self.slots.take() for _ in piece.ids[: None if after_each_token else 1]
                ]

    def commit(self, turn: Turn, count: int | None = None) -> None:
        """After a step: `count` tokens of each piece stand, by default all that it was given."""
        for piece in turn.pieces:
            sequence, start = piece.sequence, piece.sequence.held
            sequence.held += len(piece.ids) if count is None else count
            for window, pool in self.pools.items():
                pages = sequence.pages[window]
                for page in range(start // PAGE, sequence.held // PAGE):
                    if sequence.may_share(page):
                        pool.publish(pages[page], sequence.key(page))
                for page in range(_first_page(window, start), _first_page(window, sequence.held)):
                    pool.release(pages[page])
                    pages[page] = NOWHERE
            self._settle_slots(piece, start)

    def _settle_slots(self, piece: Piece, start: int) -> None:
        sequence = piece.sequence
        first = sequence.held if len(piece.slots) == 1 else start + 1
        for end, slot in enumerate(piece.slots, first):
            if start < end <= sequence.held and end % PAGE == 0:
                self._snapshot(sequence, end, slot)
            if start < end == sequence.held:
                sequence.slot, slot = slot, sequence.slot
            self.slots.release(slot)

    def _snapshot(self, sequence: Sequence, end: int, slot: int) -> None:
        if not sequence.may_share(page := end // PAGE - 1):
            return
        key = sequence.key(page)
        if end > sequence.prompt_end:  # Of a reply, only the end is of use to the next turn.
            self.slots.forget(sequence.latest_snapshot)
            sequence.latest_snapshot = key
        self.slots.publish(slot, key)
