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


@pytest.fixture(autouse=True)
def _compile_quickly(quick_compiles):
    """What XLA compiles here is only the oracle, and the steps around a kernel."""


def _is_of_a_cuda_kernel(item):
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    if "case" in chosen:
        return chosen["case"].op in emulation.device().kernels()
    if item.nodeid.startswith("tests/ops/"):
        return "native" in (chosen.get("implementation"), chosen.get("kernel"))
    return True


def pytest_collection_modifyitems(config, items):
    """Plain JAX, and the checks of arguments, are tested without this plugin."""
    config.hook.pytest_deselected(items=[x for x in items if not _is_of_a_cuda_kernel(x)])
    items[:] = filter(_is_of_a_cuda_kernel, items)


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
