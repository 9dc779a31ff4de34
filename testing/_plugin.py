"""The hooks: the options, and the worker that runs the tests."""

import faulthandler
import gc
import os
from collections.abc import Generator
from pathlib import Path

import pluggy
import pytest

from torch_tenon._name import DEVICE

from . import _expected, _summary, _table, _verdicts


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torch_tenon", "PyTorch's tests on the device")
    group.addoption(
        "--expected-failures",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a list of expected failures, besides the built-in one; may be repeated",
    )
    group.addoption(
        "--hang-timeout",
        default=1800.0,
        type=float,
        metavar="SECONDS",
        help="end the worker if one test takes this long; 0 for never (default: 1800)",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    """An older checkout's conftest.py has hooks that pytest refuses. Only PyTorch's CI needs it."""
    try:
        return (yield)
    except pluggy.PluginValidationError as error:
        file = Path(getattr(error.plugin, "__file__", ""))
        name, checkout = _expected.locate(file)
        if name != "conftest.py" or checkout is None:
            raise
        early_config.pluginmanager.set_blocked(str(file))
        return []


def _is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Runs the tests in a worker of pytest-xdist, which replaces one that has crashed."""
    option = config.option
    if hasattr(option, "numprocesses") and not _is_worker(config):
        if option.numprocesses is None and not option.usepdb and not option.tx:
            option.numprocesses = 1
        if option.maxworkerrestart is None:
            option.maxworkerrestart = "1000"
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    files = [config.invocation_params.dir / file for file in config.option.expected_failures]
    try:
        expected = _expected.ExpectedFailures([*files, *_expected.BUILT_IN])
        _table.turn_on()
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"torch_tenon.testing: {error}") from None
    config.pluginmanager.register(_verdicts.Verdicts(expected))
    if _is_worker(config):
        if config.option.hang_timeout > 0:
            config.pluginmanager.register(_Watchdog(config.option.hang_timeout))
    else:
        title = f"PyTorch's tests on {DEVICE}, with the driver {os.environ['TENON_DRIVER']}"
        config.pluginmanager.register(_summary.Summary(title))


def pytest_report_header(config: pytest.Config) -> list[str]:
    lines = [f"torch_tenon.testing: in these tests, 'cuda' stands for the device {DEVICE!r}"]
    if not hasattr(config.option, "numprocesses"):
        lines.append("torch_tenon.testing: without pytest-xdist, a crash or a hang ends the run")
    return lines


def pytest_collection_finish() -> None:
    # Some tests collect garbage at every step, and would visit each of these objects every time.
    gc.collect()
    gc.freeze()


class _Watchdog:
    """Prints the stacks of a worker that hangs, and ends it, even while the GIL is held."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # A test's output is captured, and would be lost with the process.
        self._stderr = os.dup(2)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()
