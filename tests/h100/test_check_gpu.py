"""`.ci/check-gpu`, with stand-ins for the programs that need a GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".ci/check-gpu"
STAND_IN = """#!/bin/bash
echo "in $PWD: $(basename "$0") $*"
[[ $* != *"pip install"* ]] || mkdir -p "$SITE"
[[ $* != *"$FAILING"* ]]
"""


@pytest.fixture
def check(tmp_path):
    """Runs it in an empty checkout, where the commands that hold a word fail."""
    for folder in ".ci", "bench/gpu/suites", "bin", "docs", "tests":
        (tmp_path / folder).mkdir(parents=True)
    for file in "pyproject.toml", "bench/gpu/suites/__init__.py", "bench/gpu/suites/top_k.py":
        (tmp_path / file).touch()
    for name in "python3", "compute-sanitizer":
        (tmp_path / "bin" / name).write_text(STAND_IN)
        (tmp_path / "bin" / name).chmod(0o755)
    script = shutil.copy(SCRIPT, tmp_path / ".ci")

    def run(*arguments, failing="nothing fails"):
        environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FAILING": failing}
        environment["SITE"] = str(tmp_path / "build/gpu/site")
        command = [script, "--out", "my logs", *arguments]
        status = subprocess.run(command, cwd=tmp_path, env=environment).returncode
        summary = tmp_path / "my logs/summary.txt"
        lines = summary.read_text().splitlines() if summary.exists() else []
        return status, {line.split()[0]: line.split()[-1] for line in lines}

    return run


def test_it_goes_on_after_a_failed_step_and_then_fails(check, tmp_path):
    status, verdicts = check(failing="tests/contract")
    assert status == 1 and verdicts.pop("contract") == "FAILED"
    assert set(verdicts.values()) == {"passed"}
    assert {"build", "kernels", "racecheck", "tune", "bench-top_k"} <= verdicts.keys()
    log = (tmp_path / "my logs/tune.log").read_text()
    assert log == f"in {tmp_path}/build/gpu/site: python3 -m jaxops tune\n"


def test_it_runs_the_named_steps_after_the_build(check):
    steps = "build", "tune", "memcheck", "racecheck", "initcheck"
    assert check("tune", "sanitize") == (0, dict.fromkeys(steps, "passed"))


def test_a_failed_build_ends_it(check):
    assert check(failing="pip install") == (1, {"build": "FAILED"})


def test_an_unknown_step_is_refused_before_any_runs(check):
    assert check("tune", "tset") == (2, {})
