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
from jaxops._engine.scheduling import Turn


class Tables:
    """A row of biases, and a row of earlier tokens, for each of up to `rows` turns."""

    def __init__(self, rows: int, vocab_size: int, tokens: int, mesh: Mesh | None) -> None:
        self._mesh, self._shapes = mesh, ((rows, vocab_size), (rows, tokens))
        self._bias_rows: dict[Bias, int] = {}
        self._history_rows: dict[Request, int] = {}
        self._biases: Array | None = None
        self._histories: Array | None = None

    def fill(self, turns: Sequence[Turn[Request]]) -> tuple[Any, Any]:
        """Gives the biases and the histories."""
        wanted = dict.fromkeys(turn.job.bias for turn in turns if turn.draws)
        if self._biases is None or wanted.keys() - self._bias_rows.keys():
            biases = np.zeros(self._shapes[0], np.float32)
            for row, bias in zip(biases, wanted, strict=False):
                row[[token for token, _ in bias]] = [value for _, value in bias]
            self._bias_rows = {bias: row for row, bias in enumerate(wanted)}
            self._biases = self._on_devices(biases)

        penalised = [turn for turn in turns if turn.draws and turn.job.rules.settings.has_penalties]
        self._history_rows = {turn.job: row for row, turn in enumerate(penalised)}
        if self._histories is None or penalised:
            histories = np.zeros(self._shapes[1], np.int32)
            for index, piece in enumerate(turn.pieces[0] for turn in penalised):
                tokens = piece.sequence.tokens[: piece.sequence.held] + piece.ids
                histories[index, : len(tokens)] = tokens
            self._histories = self._on_devices(histories)
        return self._biases, self._histories

    def controls(self, request: Request) -> Any:
        rows = self._bias_rows[request.bias], self._history_rows.get(request, -1)
        return sampler.controls(request, *rows)

    def _on_devices(self, x: np.ndarray) -> Array:
        if self._mesh is None:
            return jax.device_put(x)
        return jax.make_array_from_callback(x.shape, NamedSharding(self._mesh, P()), x.__getitem__)
