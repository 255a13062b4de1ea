"""Lets each GPU prove the kernels: `trials` says what to run, and a `worker` process runs it."""

import dataclasses
import sys
import time
import warnings
from typing import Any

from jaxops._core import records
from jaxops._tuning import results

_SECONDS = 170


def tune() -> dict[str, Any]:
    """Checks and times each kernel on this machine's GPUs, and keeps which ones won.

    From then on `implementation=None` uses those, in this process and in later ones with the same
    GPU model, driver and build. It takes under three minutes, shows its progress on stderr, and
    prints a table. The kernels run in another process, so one that crashes or hangs only loses.
    With no GPU it says so.

    Returns:
        A dict whose "gpus" has an entry for each model of GPU: its "platform", "model", "driver"
        and "build"; the "results" of each trial of each candidate; the "winners"; the ops that
        there was no time for, as "unfinished"; and the "path" of its record.

    Raises:
        ChildProcessError: No other process can use the GPU.
    """
    cards = records.cards()
    if not cards:
        print("JAX has no GPU here, so there is nothing to tune.")
        return {"gpus": []}
    from jaxops._tuning import supervisor  # Its trials call the package that is importing this.

    reports, found = [], []
    deadline = time.time() + _SECONDS
    for index, card in enumerate(cards):
        print(f"Tuning jaxops for {card.model}, in under three minutes.", file=sys.stderr)
        earlier = card.read() or []
        seconds = (deadline - time.time()) / (len(cards) - index)
        outcomes, unfinished = supervisor.run(card, seconds, last={w.op for w in earlier})
        winners = results.winners(outcomes, unfinished) + [w for w in earlier if w.op in unfinished]
        try:
            card.write(winners)
        except OSError as error:
            warnings.warn(f"the results hold for this process only: {error}", stacklevel=2)
        print(results.table(card, outcomes, winners, unfinished))
        found.append((card, winners))
        reports.append(
            dataclasses.asdict(card)
            | {
                "results": [outcome._asdict() for outcome in outcomes],
                "winners": [winner._asdict() for winner in winners],
                "unfinished": unfinished,
                "path": str(card.path),
            }
        )
    records.in_use.set_global(records.common(found))
    return {"gpus": reports}
