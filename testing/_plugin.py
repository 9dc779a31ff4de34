"""The hooks: the options, the worker that runs the tests, and the verdict on each test."""

import faulthandler
import functools
import gc
import os
from collections.abc import Generator
from pathlib import Path

import pluggy
import pytest

from torch_tenon import _device
from torch_tenon._name import DEVICE

from . import _device_use, _expected, _summary, _table

_UNUSED = "It passed without using the device."
_ENTRY = pytest.StashKey[_expected.Entry]()
_USE = pytest.StashKey[_device_use.Use]()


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
        default=900.0,
        type=float,
        metavar="SECONDS",
        help="end the worker if one test takes this long; 0 for never (default: 900)",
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
    config.pluginmanager.register(_Verdicts(expected))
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


def _wait_for_devices() -> None:
    for index in range(_device.device_count() if _device.is_initialized() else 0):
        _device.synchronize(index)


class _Verdicts:
    def __init__(self, expected: _expected.ExpectedFailures) -> None:
        self._expected = expected

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        locate = functools.cache(_expected.locate)
        for item in items:
            file, checkout = locate(item.path)
            name = f"{file}::{item.nodeid.partition('::')[2]}"
            if entry := self._expected.find(name, checkout):
                item.stash[_ENTRY] = entry
                if entry.error is None:
                    item.add_marker(pytest.mark.skip(reason=f"Not run: {entry.reason}"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        started = _device_use.start()
        try:
            yield
        finally:
            item.stash[_USE] = _device_use.finish(started)
            # A failure of queued work belongs to the test that queued it.
            _wait_for_devices()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        entry, use = item.stash.get(_ENTRY, None), item.stash.get(_USE, None)
        if report.failed and entry and entry.error:
            if entry.error.search(str(call.excinfo.exconly() if call.excinfo else report.longrepr)):
                report.outcome, report.wasxfail = "skipped", entry.reason
            else:
                said = f"{entry.file} expects another failure: {entry.error.pattern!r}"
                report.sections.append(("expected failure", said))
        elif report.passed and report.when == "call" and use:
            if entry:
                report.outcome = "failed"
                report.longrepr = f"{_summary.UNEXPECTED_PASS}{entry.file} says: {entry.reason}"
            elif not use.used:
                report.outcome = "skipped"
                report.longrepr = (str(item.path), item.location[1] or 0, f"Skipped: {_UNUSED}")
            elif use.off_device:
                operators = " ".join(sorted(use.off_device))
                report.user_properties.append((_summary.OFF_DEVICE, operators))
        return report
