"""Runs the benchmarks, and writes a table, JSON and a plot."""

import argparse
import importlib
import pkgutil
import platform
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxops
from bench import limits, report, suites, timing
from bench.case import Case


def _machine() -> dict[str, Any]:
    info = jaxops.info()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "cpu": model[1] if model else platform.machine(),
        "isa": info["isa"],
        "threads": info["threads"],
        "jax": info["versions"]["jax"],
    }


def _with_limits(case: Case, rounds: int, measure: Callable[[], limits.Limits]) -> report.Row:
    """A shared machine's limits change by the second, so they are measured in the same rounds."""
    samples: list[limits.Limits] = []
    result = timing.measure(case, rounds, lambda: samples.append(measure()))
    return result, limits.Limits.median(samples)


def main(
    suites: ModuleType,
    describe: Callable[[], dict[str, Any]],
    measure: Callable[[], limits.Limits],
) -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    command = f"python -m {suites.__name__.removesuffix('.suites')}"
    parser = argparse.ArgumentParser(prog=command, description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases that match")
    parser.add_argument("--rounds", type=int, default=5, help="the fewest turns for each contender")
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in names]:
        parser.error(f"no benchmark is called {unknown[0]}; there are {', '.join(names)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    machine = describe()
    print(report.describe(machine, measure()), report.HEADER, sep="\n", flush=True)
    rows = []
    for name in arguments.names or names:
        for case in importlib.import_module(f"{suites.__name__}.{name}").cases():
            if re.search(arguments.k, case.name):
                rows.append(_with_limits(case, arguments.rounds, measure))
                print(report.row(*rows[-1]), flush=True)
    if not rows:
        parser.error(f"no case matches {arguments.k}")
    report.write(arguments.out, rows, machine)


if __name__ == "__main__":
    main(suites, _machine, limits.measure)
