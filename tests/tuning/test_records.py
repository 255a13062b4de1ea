import dataclasses

import pytest

from jaxops._core import records
from jaxops._core.records import Card, Winner
from jaxops._tuning import results
from jaxops._tuning.results import Outcome

CARD = Card("cuda", "H100", "driver 1", "build 1")
WINNERS = [Winner("linear", "packed", "native"), Winner("linear", "packed", "decoded")]


@pytest.fixture(autouse=True)
def _own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("field", ["platform", "model", "driver", "build"])
def test_a_record_holds_for_one_model_driver_and_build(field):
    CARD.write(WINNERS)
    other = dataclasses.replace(CARD, **{field: "other"})
    assert CARD.read() == WINNERS and other.read() is None
    other.path.write_bytes(CARD.path.read_bytes())
    assert other.read() is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: data.replace(b"native", b"cudnn"),
        lambda data: b"\xff" + data,
        lambda data: b"[]",
        lambda data: b'{"winners": [1]}',
        lambda data: b"[" * 100_000,
    ],
)
def test_a_damaged_record_is_ignored(damage):
    CARD.write(WINNERS)
    CARD.path.write_bytes(damage(CARD.path.read_bytes()))
    assert CARD.read() is None


def test_unlike_cards_use_only_what_won_on_both():
    other = dataclasses.replace(CARD, model="A100")
    record = records.common([(CARD, WINNERS), (other, WINNERS[1:])])
    assert record.candidates("cuda", "linear", "packed") == ["decoded"]
    assert record.candidates("rocm", "linear", "packed") == []


@pytest.mark.parametrize(
    ("more", "unfinished", "expected"),
    [
        ([], [], ["b", "a"]),
        ([Outcome("op", "another kind", "b", "crashed")], [], ["a"]),
        (
            [Outcome("op", None, "a", "unfit"), Outcome("op", "big", "xla", "failed")],
            [],
            ["b", "a"],
        ),
        ([Outcome("op", None, "xla", "failed")], [], []),
        ([], ["op"], []),
    ],
)
def test_a_winner_is_clearly_faster_and_has_passed_every_check(more, unfinished, expected):
    seconds = {"xla": 1.0, "a": 0.9, "b": 0.5, "hardly": 0.99, "slow": 2.0}
    outcomes = [Outcome("op", "kind", name, "right", time) for name, time in seconds.items()]
    assert [w.candidate for w in results.winners(outcomes + more, unfinished)] == expected
