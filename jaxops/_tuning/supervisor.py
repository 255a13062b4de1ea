"""Has a worker process run the trials, and starts another wherever one dies."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence

from jaxops._core import native
from jaxops._core.op import Op
from jaxops._core.records import Card
from jaxops._tuning import trials
from jaxops._tuning.results import PLAIN, Outcome

_WORKER = "jaxops._tuning.worker"
_LONGEST_JOB = 40.0  # Seconds, compiling included.

Job = tuple[int, str]  # A trial's number, and a candidate.


def run(card: Card, seconds: float, last: Collection[str]) -> tuple[list[Outcome], list[str]]:
    """The outcomes, and the ops that did not finish in time. The ops of `last` go last."""
    deadline = time.time() + seconds
    jobs = sorted(_jobs(card.platform), key=lambda job: _op_of(job) in last)
    ops = list(dict.fromkeys(map(_op_of, jobs)))
    outcomes: list[Outcome] = []
    while jobs and time.time() < deadline:
        for outcome in _work(card, list(jobs), deadline):
            number, candidate = jobs.pop(0)
            if not outcomes or outcomes[-1].op != outcome.op:
                print(f"  {ops.index(outcome.op) + 1}/{len(ops)} {outcome.op}", file=sys.stderr)
            outcomes.append(outcome)
            if outcome.is_fault and candidate == PLAIN:  # There is nothing to compare with.
                jobs = [job for job in jobs if job[0] != number]
            elif outcome.is_fault:
                jobs = [job for job in jobs if (_op_of(job), job[1]) != (outcome.op, candidate)]
    return outcomes, list(dict.fromkeys(map(_op_of, jobs)))


def _op_of(job: Job) -> str:
    return trials.ALL[job[0]].op


def _jobs(platform: str) -> Iterator[Job]:
    for number, trial in enumerate(trials.ALL):
        has_kernel = trial.op in native.backend(platform).kernels
        candidates = ["native"] * has_kernel + [*Op.declared[trial.op].kernel(platform).substitutes]
        yield from ((number, name) for name in [PLAIN, *candidates] if candidates)


def _work(card: Card, jobs: Sequence[Job], deadline: float) -> Iterator[Outcome]:
    """One worker's outcomes, in order. A fault is its last, since it may have spoilt the GPU."""
    orders = [card.platform, card.model, jobs, deadline, _LONGEST_JOB]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAXOPS_IMPLEMENTATION": "",
    }
    command = [sys.executable, "-P", "-m", _WORKER, json.dumps(orders)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as worker:
            try:
                assert worker.stdout
                has_started = bool(worker.stdout.readline())
                for job in jobs:
                    if not (line := worker.stdout.readline()):
                        break
                    yield (outcome := _outcome(job, **json.loads(line)))
                    if outcome.is_fault:
                        return
                else:
                    return
                worker.wait()
            finally:
                worker.kill()
        log.seek(0)
        last_words = "".join(log.read().strip().splitlines()[-1:])[:200]
    if time.time() >= deadline:
        return
    if not has_started:
        raise ChildProcessError(f"tune: another process cannot use the GPU: {last_words}")
    if worker.returncode == -signal.SIGALRM:
        yield _outcome(job, status="hung", detail=f"no answer in {_LONGEST_JOB:.0f} s")
    else:
        yield _outcome(job, status="crashed", detail=f"status {worker.returncode} {last_words}")


def _outcome(job: Job, status: str, seconds: float | None = None, detail: str = "") -> Outcome:
    trial = trials.ALL[job[0]]
    return Outcome(trial.op, trial.kind, job[1], status, seconds, " ".join(detail.split()))
