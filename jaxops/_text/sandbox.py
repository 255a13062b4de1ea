"""Runs what a model or a client supplies in a process of its own, which may die of it."""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Sandbox:
    """A program of this folder, which answers a line of JSON with one. It starts when needed.

    An answer has an "error" if the process ended, as it does after the request's "seconds".
    """

    def __init__(self, program: str, needs: str) -> None:
        self._start = functools.partial(_start, program, needs)
        self._lock = threading.Lock()
        self._idle: subprocess.Popen[bytes] | None = None
        atexit.register(self._close)

    def prepare(self) -> None:
        with self._lock:
            self._idle = self._idle or self._start()

    def ask(self, **request: Any) -> dict[str, str]:
        with self._lock:
            # Only one with no open request is used again, so no interruption can mix up answers.
            process, self._idle = self._idle, None
            if process is None or process.poll() is not None:
                process = self._start()
            try:
                answer = _exchange(process, request)
            except BaseException:
                _end(process)
                raise
            self._idle = process
            return answer

    def _close(self) -> None:
        if self._idle:
            _end(self._idle)


def of(program: str, needs: str) -> Sandbox:
    """`needs` is the package that the program imports."""
    return _of_process(program, needs, os.getpid())


@functools.cache
def _of_process(program: str, needs: str, process_id: int) -> Sandbox:
    """A forked process must not share its parent's."""
    return Sandbox(program, needs)


def _start(program: str, needs: str) -> subprocess.Popen[bytes]:
    if importlib.util.find_spec(needs) is None:  # Only the sandbox spends time on importing it.
        raise ModuleNotFoundError(f"No module named {needs!r}", name=needs)
    return subprocess.Popen(
        [sys.executable, "-P", "-S", Path(__file__).with_name(program)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # The terminal's Ctrl-C is for the caller to act on.
    )


def _exchange(process: subprocess.Popen[bytes], request: Mapping[str, Any]) -> dict[str, str]:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(f"{json.dumps(request)}\n".encode())
        process.stdin.flush()
    if (line := process.stdout.readline()).endswith(b"\n"):
        return json.loads(line)
    if process.wait() == -signal.SIGPROF:
        return {"error": f"it ran for over {request['seconds']:.0f} seconds"}
    return {"error": f"its process ended with status {process.wait()}"}


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
