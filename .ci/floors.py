"""Prints the oldest allowed version of all that building, using and testing jaxops needs."""

import re
import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
extras = settings["project"]["optional-dependencies"]
requirements = [
    *settings["build-system"]["requires"],
    *settings["tool"]["scikit-build"]["build"]["requires"],
    *settings["project"]["dependencies"],
    *extras["models"],
    *extras["serve"],
    *extras["test"],
]
for requirement in requirements:
    if requirement.startswith("jaxops["):
        continue
    floor = re.sub(r"^([\w-]+)>=", r"\1==", requirement)
    if not re.match(r"[\w-]+==", floor):
        raise SystemExit(f"{requirement} has no floor")
    print(floor)
