"""Measures `jaxops generate` from launch to its first token, and its peak memory.

Run it as `python -m bench.models.startup`. "Cold" and "warm" describe the compile cache. Each
round also times a program that only starts JAX, and the table has the medians.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import jax

import jaxops
from bench.models import files

_BASELINE = "import jax; jax.devices()"
_PROMPT = "Why is the sky blue?"
_NEW_TOKENS = 16


def _baseline() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _BASELINE], check=True)
    return time.perf_counter() - start


def _launch(model: str, quantize: str | None, cache: str) -> tuple[float, int]:
    """The seconds to the first byte of text, and the most bytes that were resident."""
    command = [sys.executable, "-m", "jaxops", "generate", "-m", model, "-p", _PROMPT]
    command += ["-n", str(_NEW_TOKENS), *(["--quantize", quantize] if quantize else [])]
    start = time.perf_counter()
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
    ) as process:
        assert process.stdout and process.stderr
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(messages.decode())
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _prepared(model: str, mix: str, on_loading: bool) -> tuple[str, str | None, int]:
    """What to load, how to quantise it, and the bytes of its weights. It warms the file cache."""
    quantize = mix if on_loading and mix != "none" else None
    source = model if on_loading or mix == "none" else str(files.gguf(model, mix))
    weights = jax.tree.leaves(jaxops.load(source, quantize=quantize))
    return source, quantize, sum(x.nbytes for x in weights)


def _row(source: str, quantize: str | None, weights: int, rounds: int) -> list[str]:
    times, peak = [], 0
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            cold, cold_peak = _launch(source, quantize, cache)
            baseline = _baseline()
            warm, warm_peak = _launch(source, quantize, cache)
        times.append((baseline, warm, cold))
        peak = max(peak, cold_peak, warm_peak)
    baseline, *others = map(statistics.median, zip(*times, strict=True))
    return [
        f"{baseline:.2f} s",
        *(f"{seconds:.2f} s, {seconds / baseline:.1f}×" for seconds in others),
        *(f"{size / 1e6:.0f} MB" for size in (peak, peak - weights)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models.startup", description=__doc__)
    add = parser.add_argument
    add(
        "formats", nargs="*", default=["q4_0", "q8_0"], help="mixes, or none for the model as it is"
    )
    add("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--quantize", action="store_true", help="while loading, and not into a GGUF file first")
    add("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    print("| Weights | Starting JAX | First token, warm | Cold | Peak memory | Over the weights |")
    print("|---|---|---|---|---|---|")
    for mix in arguments.formats:
        # A child's peak starts from its parent's, so this process loads nothing itself.
        with ProcessPoolExecutor(1, get_context("spawn")) as other:
            prepared = other.submit(_prepared, arguments.model, mix, arguments.quantize).result()
        print(f"| {mix} | {' | '.join(_row(*prepared, arguments.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
