"""The examples in the docs run, and their own assertions hold."""

import re

import pytest

OFFLINE = ["ops", "sampling", "attention", "mamba", "quantization", "examples", "saving"]
OFFLINE += ["paged-attention", "gated-delta-rule", "gradients"]
DOWNLOADING = ["models", "generation", "tools", "engine", "devices", "llama"]
PAGES = ["README.md", *(f"docs/{page}.md" for page in OFFLINE + DOWNLOADING)]
# test_new_family.py and test_live_tuning.py, in tests/models, run these.
ELSEWHERE = ["docs/adding-a-family.md", "docs/fine-tuning.md"]


def examples(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    # That one needs two hosts; tests/devices/test_processes.py does the same over loopback.
    return "\n".join(block for block in blocks if "jax.distributed" not in block)


def marked(name):
    downloads = any(name == f"docs/{page}.md" for page in DOWNLOADING)
    return pytest.param(name, marks=[pytest.mark.live] * downloads)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", [marked(page) for page in PAGES])
def test_examples_run(pytestconfig, name):
    code = examples(pytestconfig.rootpath / name)
    assert code
    exec(compile(code, name, "exec"), {"__name__": "example"})


def test_no_page_with_examples_is_left_out(pytestconfig):
    root = pytestconfig.rootpath
    pages = [*root.glob("*.md"), *root.glob("docs/*.md")]
    assert {str(page.relative_to(root)) for page in pages if examples(page)} == {*PAGES, *ELSEWHERE}
