"""`python -m pytest -p tests.cuda.plugin` runs tests on the CUDA kernels, without a GPU."""

import pytest

from tests.cuda import emulation
from tests.cuda.coverage import Coverage

emulation.install()
_coverage = Coverage()


def pytest_addoption(parser):
    parser.addoption(
        "--every-instance", action="store_true", help="fail unless every CUDA kernel instance ran"
    )


def pytest_collection_modifyitems(config, items):
    """Plain JAX is tested without this plugin."""

    def is_plain(item):
        return hasattr(item, "callspec") and item.callspec.params.get("implementation") == "xla"

    config.hook.pytest_deselected(items=[item for item in items if is_plain(item)])
    items[:] = [item for item in items if not is_plain(item)]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _coverage.add(getattr(node, "workeroutput", {}).get("cuda_coverage", {}))


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput["cuda_coverage"] = Coverage.of_this_process()
    elif config.option.every_instance:
        _coverage.add(Coverage.of_this_process())
        if _coverage.unreached():
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if config.option.every_instance:
        for name in _coverage.unreached():
            terminalreporter.line(f"NEVER RAN: {name}", red=True)
        terminalreporter.line(_coverage.summary())
