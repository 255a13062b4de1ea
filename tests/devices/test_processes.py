import contextlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxops
from tests.devices import worker
from tests.models import tiny
from tests.support import assert_close


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "{}:{}".format(*server.getsockname())


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.slow
def test_two_processes_match_one_device(tmp_path, pytestconfig):
    folder, address = tiny.write(tmp_path, "hybrid-experts"), free_address()
    with contextlib.ExitStack() as stack:
        processes = []
        for index in "01":
            process = subprocess.Popen(
                [sys.executable, "-m", worker.__name__, address, index, folder],
                cwd=pytestconfig.rootpath,
                env=os.environ | {"JAX_PLATFORMS": "cpu", "no_grpc_proxy": "127.0.0.1"},
                stdout=subprocess.PIPE,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert_close(np.float32(first["logits"]), [tiny.logits("hybrid-experts")] * 2, 1e-4)
    completions = jaxops.generate(jaxops.load(folder), worker.PROMPTS, **worker.SETTINGS)
    assert first["tokens"] == [completion.tokens for completion in completions]
