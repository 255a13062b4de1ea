import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.files import absurd


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.slow
def test_absurd_and_damaged_files_are_refused_under_a_cap_on_memory():
    done = subprocess.run(
        [sys.executable, "-m", "tests.files.fuzz", "400"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    *absurdities, summary = done.stdout.splitlines()
    assert len(absurdities) == len(absurd.FILES)
    assert 100 < int(summary.split()[0]) < 400
