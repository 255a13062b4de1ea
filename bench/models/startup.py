"""Measures `jaxops generate` from launch to its first token, and its peak memory.

Run it as `python -m bench.models.startup`. Download the model first, by running it once:
"cold" and "warm" describe the compile cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import jax

import jaxops

_PROMPT = "Why is the sky blue?"
_NEW_TOKENS = 16
_CAPACITY = 512  # What `generate` allots to so short a request.


def _launch(model: str, quantize: str | None, cache: str) -> tuple[float, int]:
    """The seconds to the first byte of text, and the most bytes that were resident."""
    command = [sys.executable, "-m", "jaxops", "generate", "-m", model, "-p", _PROMPT]
    command += ["-n", str(_NEW_TOKENS), *(["--quantize", quantize] if quantize else [])]
    start = time.perf_counter()
    with subprocess.Popen(
        command,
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


def _weights_and_cache(model: str, quantize: str | None) -> int:
    loaded = jaxops.load(model, quantize=quantize)
    return sum(x.nbytes for x in jax.tree.leaves((loaded, loaded.init_cache(1, _CAPACITY))))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models.startup", description=__doc__)
    parser.add_argument("formats", nargs="*", default=["none", "q8_0", "q4_0"])
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    formats = [None if name == "none" else name for name in arguments.formats]

    # A child's peak starts from its parent's, so every launch comes before this process loads.
    launches = []
    for quantize in formats:
        with tempfile.TemporaryDirectory() as cache:
            launches.append([_launch(arguments.model, quantize, cache) for _ in ("cold", "warm")])
    print("| Weights | First token, cold | Warm | Peak memory | Over weights and cache |")
    print("|---|---|---|---|---|")
    for quantize, ((cold, cold_peak), (warm, warm_peak)) in zip(formats, launches, strict=True):
        peak = max(cold_peak, warm_peak)
        extra = peak - _weights_and_cache(arguments.model, quantize)
        cells = f"{cold:.1f} s | {warm:.1f} s | {peak / 1e6:.0f} MB | {extra / 1e6:.0f} MB"
        print(f"| {quantize or 'as in the file'} | {cells} |")


if __name__ == "__main__":
    main()
