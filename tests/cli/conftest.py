import pytest

from jaxops import _cli


@pytest.fixture
def run(capsys, monkeypatch, quick_compiles):
    """Runs the command in this process, which must not get its compile cache."""
    monkeypatch.setattr(_cli.loading, "_keep_compiled_programs", lambda: None)

    def run(*arguments):
        try:
            status = _cli.main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
