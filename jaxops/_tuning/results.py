"""How each trial went, who therefore won, and a table of both."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxops._core.records import Card, Winner

PLAIN = "xla"
# Short of this, plain JAX is the better choice, since XLA can fuse it with its neighbours.
_LEAST_SPEEDUP = 1.05


class Outcome(NamedTuple):
    """One candidate, or plain JAX, on one trial.

    Attributes:
        kind: The kind of call that the trial stands for; None if it only checks the result.
        status: "right", "unfit" if it does not take the call, or else "wrong", "failed",
            "crashed" or "hung".
    """

    op: str
    kind: str | None
    candidate: str
    status: str
    seconds: float | None = None
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.status not in ("right", "unfit")


def _plain_seconds(outcomes: Sequence[Outcome]) -> dict[tuple[str, str | None], float]:
    return {(o.op, o.kind): o.seconds for o in outcomes if o.candidate == PLAIN and o.seconds}


def winners(outcomes: Sequence[Outcome], unfinished: Collection[str]) -> list[Winner]:
    """The fastest first. A candidate with a fault, or a check left undone, wins nothing."""
    plain = _plain_seconds(outcomes)
    faulty = {(o.op, o.candidate) for o in outcomes if o.is_fault}
    unchecked = {o.op for o in outcomes if o.is_fault and o.candidate == PLAIN and not o.kind}
    return [
        Winner(o.op, o.kind, o.candidate)
        for o in sorted(outcomes, key=lambda o: o.seconds or 0)
        if o.kind and o.seconds and o.seconds * _LEAST_SPEEDUP < plain.get((o.op, o.kind), 0)
        if (o.op, o.candidate) not in faulty and o.op not in {*unfinished, *unchecked}
    ]


def table(
    card: Card, outcomes: Sequence[Outcome], won: Collection[Winner], unfinished: Collection[str]
) -> str:
    """In Markdown, for a report."""
    plain = _plain_seconds(outcomes)
    rows: list[tuple[str, ...]] = []
    rows += [("Op", "Kind of call", "Candidate", "Plain JAX, us", "Its time, us", "Verdict")]
    for o in outcomes:
        if o.is_fault or (o.seconds and o.candidate != PLAIN):
            times = (f"{1e6 * s:.0f}" if s else "" for s in (plain.get((o.op, o.kind)), o.seconds))
            verdict = "used" if (o.op, o.kind, o.candidate) in won else "not used"
            verdict = f"{o.status.upper()}: {o.detail}" if o.is_fault else verdict
            rows.append((o.op, o.kind or "other forms", o.candidate, *times, verdict))
    widths = [max(len(row[i]) for row in rows) for i in range(5)] + [7]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    notes = [f"\nNo time was left for {', '.join(unfinished)}: tune again."] if unfinished else []
    return "\n".join([f"{card.model}; {card.driver}; {card.build}\n", *lines, *notes])
