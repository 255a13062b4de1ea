"""Writes a run's results as a Markdown table, JSON and a plot."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.case import OURS
from bench.limits import Limits
from bench.timing import Result

Row = tuple[Result, Limits]
HEADER = "| Case | jaxops | Peers | Against the fastest | Of the limit |\n|---|---|---|---|---|"


def _speed(seconds: float | None, tokens: int) -> str:
    if seconds is None:
        return "absent"
    if tokens:
        return f"{tokens / seconds:.4g} tok/s"
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _share_of_limit(result: Result, limits: Limits) -> str:
    floors = {
        "bandwidth": result.bytes / limits.bytes_per_second,
        "FMA peak": result.flops / limits.flops_per_second,
    }
    limit = max(floors, key=floors.__getitem__)
    return f"{floors[limit] / result.ours:.0%} of {limit}" if floors[limit] else ""


def _cell(result: Result, name: str) -> str:
    speed, perplexity = _speed(result.seconds[name], result.tokens), result.perplexities.get(name)
    return f"{speed} (perplexity {perplexity:.3f})" if perplexity else speed


def row(result: Result, limits: Limits) -> str:
    peers = ", ".join(f"{name} {_cell(result, name)}" for name in result.seconds if name != OURS)
    speedup = "" if result.speedup is None else f"{result.speedup:.2f}×"
    ours = _cell(result, OURS)
    return f"| {result.name} | {ours} | {peers} | {speedup} | {_share_of_limit(result, limits)} |"


def describe(machine: dict[str, Any], limits: Limits) -> str:
    facts = "; ".join(f"{name}: {value}" for name, value in machine.items())
    return (
        f"{facts}; bandwidth: {limits.bytes_per_second / 1e9:.1f} GB/s; "
        f"FMA peak: {limits.flops_per_second / 1e9:.0f} GFLOP/s\n"
    )


def _plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    compared = [(r.name, r.speedup, r.best_peer[0]) for r in results if r.speedup and r.best_peer]
    figure = Figure(figsize=(9, 1.2 + 0.27 * len(compared)), layout="constrained")
    axes = figure.subplots()
    for position, (_, speedup, peer) in enumerate(compared):
        axes.barh(position, speedup - 1, left=1, color="tab:blue" if speedup >= 1 else "tab:red")
        axes.text(max(speedup, 1), position, f" {speedup:.2f}× {peer}", va="center", fontsize=8)
    axes.set_yticks(range(len(compared)), [name for name, _, _ in compared], fontsize=8)
    axes.set(xscale="log", xlabel="speed of jaxops over the fastest peer's", ymargin=0.01)
    speedups = [1.0, *(speedup for _, speedup, _ in compared)]
    axes.set_xlim(min(speedups) * 0.9, max(speedups) * 2.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.savefig(path, format="png", dpi=110)


def _plot_curves(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    curves: dict[tuple[str, str], dict[int, float]] = {}
    for result in results:
        for contender, seconds in result.seconds.items():
            if result.curve and seconds:
                curves.setdefault((result.curve[0], contender), {})[result.curve[1]] = seconds * 1e3
    names, contenders = (list(dict.fromkeys(column)) for column in zip(*curves, strict=True))
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    for (name, contender), points in curves.items():
        style = f"C{names.index(name)}{('o-', 's:', '^--')[contenders.index(contender) % 3]}"
        axes.loglog(list(points), list(points.values()), style, label=f"{name}: {contender}")
    contexts = sorted({context for points in curves.values() for context in points})
    axes.set_xticks(contexts, map(str, contexts))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="tokens of context", ylabel="ms per token and layer")
    axes.legend(fontsize=8)
    figure.savefig(path, format="png", dpi=110)


def _replace(path: Path, write: Callable[[Path], Any]) -> None:
    path = path.resolve()  # As with `open`, a link's target is written.
    partial = path.with_name(f".{path.name}.partial")
    write(partial)
    partial.replace(path)


def write(folder: Path, rows: Sequence[Row], machine: dict[str, Any]) -> None:
    results, limits = [result for result, _ in rows], Limits.median(each for _, each in rows)
    folder.mkdir(parents=True, exist_ok=True)
    notes = sorted({f"- {name}: {note}" for r in results for name, note in r.notes.items()})
    lines = [describe(machine, limits), HEADER, *(row(*each) for each in rows), "", *notes]
    data = {
        "machine": machine,
        "limits": dataclasses.asdict(limits),
        "results": [
            dataclasses.asdict(r) | {"speedup": r.speedup, "limits": dataclasses.asdict(each)}
            for r, each in rows
        ],
    }
    _replace(folder / "results.md", lambda path: path.write_text("\n".join(lines), "utf-8"))
    _replace(folder / "results.json", lambda path: path.write_text(json.dumps(data, indent=1)))
    try:
        _replace(folder / "results.png", lambda path: _plot(results, path))
        if any(result.curve for result in results):
            _replace(folder / "context.png", lambda path: _plot_curves(results, path))
    except ImportError:
        print("No plot: matplotlib is absent.")
