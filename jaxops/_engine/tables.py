"""What the sampler looks up for a row. It is too large to send anew with every step."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._engine import sampler
from jaxops._engine.request import Bias, Request
from jaxops._engine.scheduling import PAGE, Capacity, Turn


class Tables:
    """The tables of a `Sampler`, for the turns of all `lanes`."""

    def __init__(self, capacity: Capacity, lanes: int, vocab_size: int, mesh: Mesh | None) -> None:
        rows, lines = lanes * capacity.rows, lanes * max(capacity.rows, capacity.checked)
        self._mesh = mesh
        self._kinds: dict[str, Any] = {
            "biases": ((rows, vocab_size), np.float32),
            "histories": ((rows, PAGE * capacity.longest), np.int32),
            "masks": ((lines, -(-vocab_size // 32)), np.int32),
        }
        self._arrays: dict[str, Array] = {}
        self._bias_rows: dict[Bias, int] = {}
        self._history_rows: dict[Request, int] = {}
        self._mask_rows: dict[Request, int] = {}

    def fill(self, turns: Sequence[Turn[Request]]) -> dict[str, Array]:
        drawing = [turn for turn in turns if turn.draws]
        self._fill_biases([turn.job.bias for turn in drawing])
        self._fill_histories([turn for turn in drawing if turn.job.rules.settings.has_penalties])
        self._fill_masks([turn for turn in drawing if turn.job.matcher])
        for name in self._kinds.keys() - self._arrays.keys():
            self._send(name, self._zeros(name))
        return self._arrays

    def controls(self, request: Request) -> Any:
        others = (rows.get(request, -1) for rows in (self._history_rows, self._mask_rows))
        return sampler.controls(request, self._bias_rows[request.bias], *others)

    def _fill_biases(self, biases: Sequence[Bias]) -> None:
        if self._bias_rows.keys() >= set(biases):
            return
        table, rows = self._zeros("biases"), {x: i for i, x in enumerate(dict.fromkeys(biases))}
        for bias, row in rows.items():
            table[row, [token for token, _ in bias]] = [value for _, value in bias]
        self._bias_rows = {}  # They must never be out of step, not even after Ctrl-C.
        self._send("biases", table)
        self._bias_rows = rows

    def _fill_histories(self, turns: Sequence[Turn[Request]]) -> None:
        self._history_rows = {turn.job: row for row, turn in enumerate(turns)}
        if not turns:
            return
        table = self._zeros("histories")
        for row, piece in enumerate(turn.pieces[0] for turn in turns):
            tokens = piece.sequence.tokens[: piece.sequence.held] + piece.ids
            table[row, : len(tokens)] = tokens
        self._send("histories", table)

    def _fill_masks(self, turns: Sequence[Turn[Request]]) -> None:
        self._mask_rows = {}
        if not turns:
            return
        table, row = self._zeros("masks"), 0
        for turn in turns:
            assert turn.job.matcher
            draft = turn.pieces[0].ids[1:] if turn.is_tentative else ()
            masks = np.frombuffer(turn.job.matcher.masks(draft), "<i4").reshape(1 + len(draft), -1)
            self._mask_rows[turn.job], table[row : row + len(masks)] = row, masks
            row += len(masks)
        self._send("masks", table)

    def _zeros(self, name: str) -> np.ndarray:
        return np.zeros(*self._kinds[name])

    def _send(self, name: str, x: np.ndarray) -> None:
        if self._mesh is None:
            self._arrays[name] = jax.device_put(x)
        else:
            everywhere = NamedSharding(self._mesh, P())
            self._arrays[name] = jax.make_array_from_callback(x.shape, everywhere, x.__getitem__)
