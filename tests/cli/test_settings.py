"""A setting is declared once."""

import dataclasses

import pytest

import jaxops
from jaxops import _cli
from jaxops._engine.declaration import declare, declared
from jaxops._engine.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class More(Settings):
    patience: int = declare(
        "waiting", 3, "Waits 5% more than `top_k`.", "-pa --patience", least=1, most=9, alias="calm"
    )


@pytest.fixture
def _more(monkeypatch):
    monkeypatch.setattr(_cli.setting_flags, "Settings", More)


def test_a_new_setting_is_validated():
    assert (More().patience, More.of({"calm": 9}).patience) == (3, 9)
    for bad in 0, 10, 1.5, None:
        with pytest.raises(ValueError, match="patience must be an integer, at least 1, at most 9"):
            More(patience=bad)
    with pytest.raises(TypeError, match="give patience by one name, not also as calm"):
        More.of({"calm": 1, "patience": 1})
    with pytest.raises(TypeError, match="no setting called 'patience'"):
        Settings.of({"patience": 1})


@pytest.mark.usefixtures("_more")
def test_a_new_setting_has_its_flag(run, request_of):
    assert request_of("-p", "hi", "--patience", 4)["patience"] == 4
    status, _, err = run("chat", "-pa", "0")
    assert status == 1 and err.startswith("jaxops: error: -pa: patience must be an integer")


@pytest.mark.usefixtures("_more")
def test_a_new_setting_has_its_help(run):
    shown = " ".join(run("generate", "--help")[1].split())
    assert shown.endswith("--patience N Waits 5% more than --top-k. Default: 3.")
    assert "seed: Decides the random draws" in jaxops.generate.__doc__


def test_the_manual_has_every_setting_and_flag(pytestconfig):
    library, command = (
        (pytestconfig.rootpath / "docs" / page).read_text("utf-8")
        for page in ("generation.md", "cli.md")
    )
    for name, setting in declared(Settings).items():
        assert f"`{name}`" in library or f"`{name}=" in library
        for spellings in (flag.spellings.split() for flag in setting.flags):
            assert any(f"`{flag}{end}" in command for flag in spellings for end in " `"), spellings
