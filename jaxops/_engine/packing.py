"""The turns of a step, as the arrays that its program takes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxops._engine.programs import LONGEST_DRAFT, Batch, Kind
from jaxops._engine.request import NO_TOKEN, Request
from jaxops._engine.sampler import CONTROLS
from jaxops._engine.scheduling import NOWHERE, Capacity, Turn
from jaxops._models.blocks import Places


def count_tokens(turns: Sequence[Turn[Request]]) -> int:
    return sum(len(piece.ids) for turn in turns for piece in turn.pieces)


def starts(turns: Sequence[Turn[Request]]) -> Iterator[tuple[Turn[Request], int, int]]:
    """Each turn, with its first row and its first token."""
    row = token = 0
    for turn in turns:
        yield turn, row, token
        row, token = row + len(turn.pieces), token + count_tokens([turn])


def pack(
    turns: Sequence[Turn[Request]],
    kind: Kind,
    size: int,
    capacity: Capacity,
    controls_of: Callable[[Request], Any],
) -> Batch:
    """One lane's batch of `size` tokens."""

    def filled(value: int, *shape: int) -> Any:
        return np.full(shape, value, np.int32)

    rows = min(size, capacity.rows)
    ids, positions, owners, targets = (filled(x, size) for x in (0, 0, -1, NO_TOKEN))
    lengths, kv_lengths, budgets, slots = (filled(x, rows) for x in (0, 0, 0, NOWHERE))
    pages = {window: filled(NOWHERE, rows, capacity.longest) for window in (0, *capacity.windows)}
    dst_slots = filled(NOWHERE, rows, LONGEST_DRAFT + 1)
    leaders, controls = np.arange(rows, dtype=np.int32), np.zeros(rows, CONTROLS)
    limits = np.zeros(rows, np.float32)
    for turn, leader, start in starts(turns):
        if turn.draws:
            budgets[leader], limits[leader] = turn.draws, turn.doubt_limit
            controls[leader] = controls_of(turn.job)
        for row, piece in enumerate(turn.pieces, leader):
            sequence, count = piece.sequence, len(piece.ids)
            span, end = slice(start, start := start + count), sequence.held + count
            ids[span], positions[span], owners[span] = piece.ids, range(sequence.held, end), row
            lengths[row], kv_lengths[row], leaders[row] = count, end, leader
            for window, own in sequence.pages.items():
                pages[window][row, : len(own)] = own
            if piece.slots:
                slots[row] = sequence.slot if sequence.held else piece.slots[0]
                dst_slots[row, : len(piece.slots)] = piece.slots
            if turn.job.is_scored:
                targets[span] = sequence.tokens[sequence.held + 1 : end + 1]

    places_of_rows = np.ones_like(lengths) if kind is Kind.DECODE else lengths
    cu_seqlens = np.append(0, places_of_rows.cumsum()).astype(np.int32)
    places = Places(pages, slots, dst_slots if kind is Kind.VERIFY else dst_slots[:, 0], owners)
    drawing = leaders, budgets, limits, controls.view(np.int32).reshape(rows, -1)
    return Batch(cu_seqlens, kv_lengths, positions, places, ids, targets, *drawing)
