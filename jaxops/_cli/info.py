"""Shows the versions, instruction sets and kernels that are installed."""

import argparse
import json

import jaxops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    info = jaxops.info()
    if arguments.json:
        print(json.dumps(info))
        return
    lines = info["versions"] | {
        "implementation": info["implementation"] or "the fastest for each call",
        "isa": f"{info['isa']} (of {', '.join(info['isas'])})" if info["isa"] else "none",
        "threads": info["threads"],
    }
    for platform, kernels in info["kernels"].items():
        lines[f"{platform} kernels"] = (
            ", ".join(kernels) or f"none: {info['missing'].get(platform)}"
        )
        if others := [name for name in kernels if name not in info["defaults"][platform]]:
            lines[f"{platform} unused"] = f"{', '.join(others)} (only with implementation 'native')"
    if info["advice"]:
        lines["advice"] = info["advice"]
    for name, value in lines.items():
        print(f"{name:<15} {value}")
