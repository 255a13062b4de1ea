"""Shows where the time of a decode step and of a prompt goes: python -m bench.breakdown."""

import argparse
import collections
import re
import statistics
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxops

_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\w+\[[\d,]*\])\S* (\S+?)\((.*)")
_RUNS = 9


def _labels(program: jax.stages.Compiled) -> dict[str, str]:
    """For each instruction, its kernel, or else that XLA runs it. Products show their outputs."""
    labels = {}
    for name, result, _, rest in _INSTRUCTION.findall(program.as_text() or ""):
        kernel = re.search(r'custom_call_target="jaxops_(\w+)"', rest)
        labels[name] = kernel[1] if kernel else "XLA's own ops"
        if labels[name].endswith("linear"):
            weight = re.search(r"operand_layout_constraints=.*?, (\w+\[\d+(,\d+)+\])", rest)
            labels[name] += f" {weight[1] if weight else result}"
    return labels


def _events(folder: str) -> list[tuple[float, float, str]]:
    profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes for line in plane.lines]
    return sorted((e.start_ns, e.duration_ns, e.name) for line in lines for e in line.events)


def breakdown(model: jaxops.Model, context: int, length: int) -> dict[str, float]:
    """The median microseconds of each kind of op, for `length` tokens after `context` others."""
    read = jax.jit(lambda model, *inputs: model(*inputs, last_only=True), donate_argnums=2)
    tokens = np.random.default_rng(0).integers(0, 1000, (1, context + length), np.int32)
    cache = model.init_cache(1, context + length)
    if context:
        _, cache = read(model, tokens[:, :context], cache)
    program = read.lower(model, tokens[:, context:], cache).compile()
    copies = jax.block_until_ready([jax.tree.map(jax.numpy.copy, cache) for _ in range(_RUNS)])
    settings = jax.profiler.ProfileOptions()
    settings.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=settings):
            for copy in copies:
                jax.block_until_ready(program(model, tokens[:, context:], copy))
        labels = _labels(program)
        events = [event for event in _events(folder) if event[2] in labels]

    runs = []
    for run in np.array_split(np.array(events, object), _RUNS):
        spent: dict[str, float] = collections.defaultdict(float)
        for _, duration, name in run:
            spent[labels[name]] += duration / 1e3
        whole = (max(run[:, 0] + run[:, 1]) - run[0, 0]) / 1e3
        runs.append(spent | {"between ops": whole - sum(spent.values())})
    return {label: statistics.median(run[label] for run in runs) for label in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.breakdown", description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--context", type=int, default=128, help="tokens before the decode step")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the prompt")
    arguments = parser.parse_args()
    model = jaxops.load(arguments.model, quantize=arguments.quantize)
    for title, context, length in ("Decode", arguments.context, 1), ("Prompt", 0, arguments.prompt):
        spent = breakdown(model, context, length)
        total = sum(spent.values())
        print(f"\n| {title} | {total:.0f} µs | 100% |\n|---|---|---|")
        for label, time in sorted(spent.items(), key=lambda item: -item[1]):
            print(f"| {label} | {time:.0f} µs | {time / total:.1%} |")


if __name__ == "__main__":
    main()
