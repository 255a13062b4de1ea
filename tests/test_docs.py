"""The Python blocks of these pages run in order, with their assertions."""

import re

import pytest


def run(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": page.stem})


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", ["mamba.md", "examples.md"])
def test_examples_run(pytestconfig, name):
    run(pytestconfig.rootpath / "docs" / name)
