"""`tune` from end to end, with the interpreter for a GPU."""

import json
import re
import time
import types

import jax
import numpy as np
import pytest

import jaxops
from jaxops import _cli
from jaxops._core import records
from jaxops._core.op import Op
from jaxops._tuning import supervisor, trials, worker
from tests.cuda import tune_rig as rig
from tests.models import scripted
from tests.support import compiled, kernels_in

REAL_TRIALS = trials.ALL
WINNERS = [
    ("linear", "packed, few rows", "decoded"),
    ("linear", "packed, many rows", "decoded"),
    ("linear", "packed, few rows", "native"),
    ("causal_conv1d_update", "all", "native"),
]


def start_afresh():
    """As a new process would."""
    records._stored.cache_clear()
    records.in_use.set_global(None)
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _rig(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(records, "PLATFORMS", ("cpu",))
    monkeypatch.setattr(trials, "ALL", rig.TRIALS)
    monkeypatch.setattr(supervisor, "_WORKER", rig.__name__)
    start_afresh()
    yield
    start_afresh()


def winners_of(result):
    return [tuple(winner.values()) for winner in result["gpus"][0]["winners"]]


def test_winners_become_the_defaults_now_and_in_later_processes(capsys):
    linear, arguments = jax.jit(jaxops.linear), rig.product(1)

    def kernels():
        mapped = jax.vmap(jaxops.linear), *jax.tree.map(lambda x: x[None], arguments)
        return kernels_in(linear.lower(*arguments).compile()), kernels_in(compiled(*mapped))

    assert kernels() == ([], []) and "jaxops.tune()" in jaxops.info()["advice"]
    result = jaxops.tune()
    assert winners_of(result) == WINNERS and json.dumps(result)
    table, progress = capsys.readouterr()
    assert re.search(
        r"\| linear +\| packed, many rows +\| native +\| 1000000 +\| 2000000 +\| not", table
    )
    assert "1/2 linear" in progress and "2/2 causal_conv1d_update" in progress
    for _ in "this process", "a later one":
        assert kernels() == (["dequantize"], ["linear"])  # The fastest does not take a stack.
        assert jaxops.info()["defaults"]["cpu"] == ["causal_conv1d_update", "linear"]
        assert jaxops.info()["advice"] is None
        start_afresh()
    records.cards()[0].path.write_text("{")
    assert kernels() == ([], []) and jaxops.info()["advice"]


def test_a_faulty_candidate_costs_nothing_else(monkeypatch, capsys):
    monkeypatch.setitem(Op.declared["linear"].kernels, "cpu", rig.with_faults(rig.FAULTY))
    result = jaxops.tune()
    assert winners_of(result) == WINNERS
    faults = [(r["candidate"], r["status"]) for r in result["gpus"][0]["results"] if r["detail"]]
    assert faults == list(zip(rig.FAULTY, ["wrong", "failed", "crashed", "hung"], strict=True))
    assert re.search(r"WRONG: 1\d of 16 values differ", capsys.readouterr().out)
    assert 0 < float(rig.alarm_file().read_text()) <= 40


def test_it_stops_in_time_and_keeps_what_it_knew(monkeypatch, capsys):
    known = records.Winner("linear", "packed, few rows", "native")
    records.cards()[0].write([known])
    monkeypatch.setitem(Op.declared["linear"].kernels, "cpu", rig.with_faults(["hangs"]))
    monkeypatch.setattr(supervisor, "_LONGEST_JOB", 1000)
    clock = types.SimpleNamespace(time=lambda: time.time() + 180 * rig.alarm_file().exists())
    monkeypatch.setattr(supervisor, "time", clock)
    result = jaxops.tune()
    assert winners_of(result) == [WINNERS[-1], known]  # What it knew nothing of went first.
    assert "No time was left for linear" in capsys.readouterr().out
    assert 0 < float(rig.alarm_file().read_text()) < 180


def test_a_worker_that_cannot_start_is_an_error_and_no_record(monkeypatch):
    monkeypatch.setattr(supervisor, "_WORKER", "no_such_module")
    with pytest.raises(ChildProcessError, match=r"cannot use the GPU: .*no_such_module"):
        jaxops.tune()
    assert records.untuned()


def test_the_command_line_tunes_on_its_first_run_only(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trials, "ALL", rig.TRIALS[:2])
    monkeypatch.setattr(_cli.compile_cache, "enable", lambda: None)
    command = ["generate", "-m", str(scripted.write(tmp_path / "model")), "-p", "Hi", "-n", "0"]
    for is_first in True, False:
        assert _cli.main([*command, "--json"]) == 0
        out, err = capsys.readouterr()
        assert json.loads(out)["tokens"] == [] and ("Tuning jaxops" in err) == is_first


def test_every_kernel_has_trials_that_reach_it_under_their_own_kind(monkeypatch):
    monkeypatch.setattr(trials, "ALL", REAL_TRIALS)
    monkeypatch.setattr("jaxops._tuning.inputs._pool", lambda dtype: np.zeros(1000, dtype))
    assert {trial.op for trial in REAL_TRIALS} == set(jaxops.info()["kernels"]["cpu"])
    for trial in REAL_TRIALS:
        program = worker.lowered(trial, "cpu", "native", jax.eval_shape(trial.inputs))
        assert f"@jaxops_{trial.op}(" in program.as_text(), (trial.op, trial.kind)
