"""The manual's links lead somewhere, and the code that it quotes is the code that there is."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def links(page):
    without_code = re.sub(r"`[^`\n]*`", "code", prose(page))
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = {ROOT / path for path, _ in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}


def test_the_excerpts_are_in_their_files():
    """Each begins with its file's name, and a line of dots stands for what it leaves out."""
    guide = (ROOT / "docs/adding-an-op.md").read_text("utf-8")
    excerpts = re.findall(r"(?ms)^```\w+ excerpt\n(?:#|//) (\S+)\n(.*?)^```", guide)
    assert 2 * len(excerpts) == guide.count("```") > 0
    for path, excerpt in excerpts:
        rest = (ROOT / path).read_text("utf-8")
        for passage in re.split(r"(?m)^ *\.\.\.\n", excerpt):
            _, found, rest = rest.partition(passage)
            assert found, f"{path} no longer has:\n{passage}"
