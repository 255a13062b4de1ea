from jaxops._core import records
from jaxops._core.records import Record, Winner
from jaxops._tuning import trials


def as_if_won(platform, choose):
    """A block in which `choose(op, kind)` gives the candidates that won each kind of call."""
    kinds = dict.fromkeys((trial.op, trial.kind) for trial in trials.ALL if trial.kind)
    winners = [Winner(op, kind, name) for op, kind in kinds for name in choose(op, kind)]
    return records.in_use(Record(tuple((platform, winner) for winner in winners)))
