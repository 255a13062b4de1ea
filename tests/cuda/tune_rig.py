"""Makes the CPU a GPU to `tune`: the interpreter runs the CUDA kernels, on small trials.

Run as a module, it is the worker. The interpreter is always slow, so times come from `SECONDS`.
"""

import dataclasses
import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np

import jaxops
from jaxops._core.dispatch import Substitute
from jaxops._core.op import Op
from jaxops._tuning import trials, worker
from jaxops._tuning.inputs import normal, weight
from jaxops._tuning.trials import Trial
from tests.cuda import emulation

SECONDS = {"xla": 1.0, "native": 0.5, "decoded": 0.25}  # Any other takes 0.1.
SLOW_KIND = "packed, many rows"  # Here "native" takes 2.


def product(rows):
    return normal(rows, 64), weight("q4_0", 8, 64)


TRIALS = [
    Trial("linear", None, jaxops.linear, lambda: (normal(2, 64), weight("q8_0", 8, 64)), 0.03),
    Trial("linear", "packed, few rows", jaxops.linear, functools.partial(product, 1), 0.03),
    Trial("linear", SLOW_KIND, jaxops.linear, functools.partial(product, 17), 0.03),
    Trial(
        "causal_conv1d_update",
        "all",
        jaxops.causal_conv1d_update,
        lambda: (normal(2, 3, 8), normal(2, 8, seed=1), normal(8, 4, seed=2)),
        has_state=True,
    ),
]


def _in_flight(action):
    """A candidate that takes this action while its program runs."""

    def product(x, weight, **_):
        result = jax.ShapeDtypeStruct((len(x), len(weight)), x.dtype)
        return jax.pure_callback(lambda x: action(result.shape), result, x)

    return Substitute(product, lambda **_: None)


def alarm_file():
    return Path(os.environ["XDG_CACHE_HOME"], "alarm")


def _hang(shape):
    """Notes how long it would be waited for, and moves that moment to now."""
    left, _ = signal.getitimer(signal.ITIMER_REAL)
    alarm_file().write_text(str(left))
    signal.setitimer(signal.ITIMER_REAL, min(left, 0.01))
    time.sleep(300)


FAULTY = {
    "errs": _in_flight(lambda shape: np.ones(shape, np.float32)),
    "raises": _in_flight(lambda shape: 1 / 0),
    "crashes": _in_flight(lambda shape: os.abort()),
    "hangs": _in_flight(_hang),
}


def with_faults(names):
    """`linear`'s CUDA candidates, and these too."""
    kernel = Op.declared["linear"].kernels["cuda"]
    faulty = {name: FAULTY[name] for name in names}
    return dataclasses.replace(kernel, substitutes=faulty | kernel.substitutes)


def main(orders):
    emulation.install()
    trials.ALL = TRIALS
    Op.declared["linear"].kernels["cpu"] = with_faults(FAULTY)
    enter = worker._Contest.enter

    def with_set_times(self, candidate):
        report = enter(self, candidate)
        if report.get("seconds"):
            is_slow = (candidate, self._trial.kind) == ("native", SLOW_KIND)
            report["seconds"] = 2.0 if is_slow else SECONDS.get(candidate, 0.1)
        return report

    worker._Contest.enter = with_set_times
    worker.work(*json.loads(orders))


if __name__ == "__main__":
    main(sys.argv[1])
