"""Checks that a case's contenders agree, then times them in turns."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

from bench.case import OURS, Case, Run

_TURN_SECONDS, _ROUND_SECONDS = 0.03, 0.5
# Idle workers of every library spin for a while, which would slow the next contender.
_SETTLE_SECONDS = 0.03


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    seconds: dict[str, float | None]  # The median for each contender; None if it is absent.
    notes: dict[str, str]
    bytes: int
    flops: int
    tokens: int
    curve: tuple[str, int] | None = None
    unranked: tuple[str, ...] = ()
    perplexities: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def ours(self) -> float:
        return self.seconds[OURS] or float("nan")

    @property
    def best_peer(self) -> tuple[str, float] | None:
        others = OURS, *self.unranked
        peers = [(name, t) for name, t in self.seconds.items() if t and name not in others]
        return min(peers, key=lambda peer: peer[1], default=None)

    @property
    def speedup(self) -> float | None:
        return None if self.best_peer is None else self.best_peer[1] / self.ours


def _prepare(case: Case) -> dict[str, Run]:
    runs = {}
    for name, prepare in case.contenders.items():
        try:
            runs[name] = prepare()
        except ImportError:
            if name == OURS:
                raise
    return runs


def _answer(run: Run) -> np.ndarray:
    run.reset()
    return np.array(run.answer(run.call()))


def _turn(run: Run) -> float:
    time.sleep(_SETTLE_SECONDS)
    samples: list[float] = []
    while sum(samples) < _TURN_SECONDS:
        run.reset()
        start = time.perf_counter()
        if run.times_itself:
            samples.append(run.call())
        else:
            run.call()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples) / run.repeats


def in_turns(
    runs: Mapping[str, Run], rounds: int, after_round: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """The median seconds of each run. Quick ones get more than `rounds` rounds."""
    turns: list[dict[str, float]] = []
    deadline = time.perf_counter() + rounds * _ROUND_SECONDS
    while len(turns) < rounds or time.perf_counter() < deadline:
        turns.append({name: _turn(run) for name, run in runs.items()})
        after_round()
    return {name: statistics.median(turn[name] for turn in turns) for name in runs}


def measure(case: Case, rounds: int, after_round: Callable[[], object] = lambda: None) -> Result:
    runs = _prepare(case)
    ours = _answer(runs[OURS])
    for name, run in runs.items():
        error = 0.0 if name == OURS or run.times_itself else case.error(_answer(run), ours)
        if not error <= case.tolerance:
            raise RuntimeError(
                f"{case.name}: {name} differs from {OURS} by {error:.3g}, over {case.tolerance:g}"
            )
    medians = in_turns(runs, rounds, after_round)
    seconds = {name: medians.get(name) for name in case.contenders}
    notes = {name: run.note for name, run in runs.items() if run.note}
    traffic = case.bytes or runs[OURS].bytes
    work = traffic, case.flops, case.tokens
    perplexities = {name: run.perplexity for name, run in runs.items() if run.perplexity}
    return Result(case.name, seconds, notes, *work, case.curve, case.unranked, perplexities)
