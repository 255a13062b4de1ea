"""ik_llama.cpp as a peer, through the `llama-bench` whose path is in IK_LLAMA_BENCH."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from bench.case import Run, threads


def prepare(path: Callable[[], Path], prompt: int, decode: int, repack: bool) -> Run:
    """Each call loads the file afresh. The program times itself, and shows no logits."""
    program = os.environ.get("IK_LLAMA_BENCH")
    if not program:
        raise ImportError("IK_LLAMA_BENCH is not set")
    settings = {"-m": path(), "-p": prompt, "-n": decode, "-t": threads(), "-rtr": int(repack)}
    command = [program, "-r", "1", "-o", "json"]
    command += [str(word) for setting in settings.items() for word in setting]

    def call() -> float:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
        [test] = json.loads(done.stdout[done.stdout.index("[\n") :])  # Its log may come first.
        return test["avg_ns"] / 1e9

    return Run(call, times_itself=True, note="`llama-bench`, with flash attention")
