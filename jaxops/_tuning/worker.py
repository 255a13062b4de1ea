"""The process that runs trials. It prints an empty line, and then one of JSON for each job."""

import contextlib
import functools
import json
import os
import signal
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import native, records
from jaxops._core.records import Record, Winner
from jaxops._tuning import trials
from jaxops._tuning.results import PLAIN
from jaxops._tuning.trials import Trial

_ROUNDS, _ROUND_SECONDS, _MAX_CALLS = 3, 0.02, 50


class _Contest:
    """One trial, with its inputs and plain JAX's answer."""

    def __init__(self, trial: Trial, platform: str) -> None:
        self._trial, self._platform = trial, platform
        self._inputs = jax.device_put(trial.inputs())
        self._plain = lowered(trial, platform, PLAIN, self._inputs)
        self._plain_program = self._plain.compile()
        self._expected = self._answer(self._plain_program)

    def enter(self, candidate: str) -> dict[str, Any]:
        program = self._plain_program
        if candidate != PLAIN:
            own = lowered(self._trial, self._platform, candidate, self._inputs)
            if own.as_text() == self._plain.as_text():
                return {"status": "unfit"}
            program = own.compile()
            for actual, expected in zip(self._answer(program), self._expected, strict=True):
                if problem := _difference(actual, expected, self._trial.tolerance):
                    return {"status": "wrong", "detail": problem}
        return {"status": "right", "seconds": self._seconds(program) if self._trial.kind else None}

    def _run(self, program: Any, state: Any, calls: int) -> tuple[Any, Any]:
        """Launches without waiting, so that the GPU has work queued."""
        for _ in range(calls):
            result = program(state, *self._inputs[1:])
            state = result[-1] if self._trial.has_state else state
        return jax.block_until_ready((result, state))

    def _first_input(self) -> Any:
        first = self._inputs[0]
        return jax.tree.map(jnp.copy, first) if self._trial.has_state else first

    def _answer(self, program: Any) -> list[np.ndarray]:
        result, _ = self._run(program, self._first_input(), 1)
        return [np.asarray(x) for x in jax.tree.leaves(self._trial.answer(result))]

    def _seconds(self, program: Any) -> float:
        state, calls, best = self._first_input(), 1, np.inf
        for _ in range(1 + _ROUNDS):
            start = time.perf_counter()
            _, state = self._run(program, state, calls)
            best = min(best, (time.perf_counter() - start) / calls)
            calls = int(np.clip(_ROUND_SECONDS / best, 1, _MAX_CALLS))
        return best


def lowered(trial: Trial, platform: str, candidate: str, inputs: Any) -> jax.stages.Lowered:
    """The program that users would get, had this candidate won."""
    kinds = {trial.kind} if trial.kind else {t.kind for t in trials.ALL if t.op == trial.op}
    winners = [Winner(trial.op, kind, candidate) for kind in kinds if kind and candidate != PLAIN]
    with records.in_use(Record(tuple((platform, winner) for winner in winners))):
        function = jax.jit(trial.function, donate_argnums=[0] * trial.has_state)
        return function.lower(*inputs)


def _difference(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    """Integers must be equal, and floats within `tolerance` of the largest."""
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        wrong = actual != expected
    else:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        largest = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
        wrong = ~np.isclose(actual, expected, 0, tolerance * largest, equal_nan=True)
    return f"{wrong.sum()} of {wrong.size} values differ from plain JAX's" if wrong.any() else None


def work(platform: str, model: str, jobs: list[Any], deadline: float, longest: float) -> None:
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print too.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def limit_time() -> None:
        """The signal ends even a process that waits for a kernel."""
        signal.setitimer(signal.ITIMER_REAL, np.clip(deadline - time.time(), 1e-3, longest))

    @functools.lru_cache(maxsize=1)
    def contest(number: int) -> _Contest:
        return _Contest(trials.ALL[number], platform)

    limit_time()
    device = next(device for device in native.devices(platform) if device.device_kind == model)
    native.backend(platform)
    print(file=reports)
    with jax.default_device(device):
        for number, candidate in jobs:
            limit_time()
            try:
                report = contest(number).enter(candidate)
            except Exception as error:
                report = {"status": "failed", "detail": f"{type(error).__name__}: {error}"[:200]}
            print(json.dumps(report), file=reports)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        work(*json.loads(sys.argv[1]))
