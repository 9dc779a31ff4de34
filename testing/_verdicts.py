"""Judges each test by its use of the device, and by the lists of expected failures."""

import dataclasses
import functools
from collections.abc import Generator

import pytest

from torch_tenon import _device

from . import _device_use, _expected, _summary


@dataclasses.dataclass
class _Test:
    entry: _expected.Entry | None
    use: _device_use.Use | None = None
    """None until the test has returned, and so for its subtests."""
    has_failed: bool = False


_TEST = pytest.StashKey[_Test]()


def _wait_for_devices() -> None:
    for index in range(_device.device_count() if _device.is_initialized() else 0):
        _device.synchronize(index)


def _judge_failure(report: pytest.TestReport, message: str, entry: _expected.Entry) -> None:
    if entry.error is None:
        return
    if entry.error.search(message):
        report.outcome, report.wasxfail = "skipped", entry.reason
    else:
        said = f"{entry.file} expects another failure: {entry.error.pattern}"
        report.sections.append(("expected failure", said))


def _judge_pass(report: pytest.TestReport, test: _Test, use: _device_use.Use) -> None:
    if test.entry and test.has_failed:
        report.outcome, report.wasxfail = "skipped", test.entry.reason
    elif test.entry and not test.entry.sometimes:
        report.outcome = "failed"
        report.longrepr = f"{_summary.UNEXPECTED_PASS}{test.entry.file} says: {test.entry.reason}"
    elif not use.used and not test.has_failed:
        file, line, _ = report.location
        report.outcome = "skipped"
        report.longrepr = (file, line or 0, "Skipped: It passed without using the device.")
    else:
        if test.entry:
            report.user_properties.append((_summary.MAY_FAIL, test.entry.reason))
        if use.off_device:
            report.user_properties.append((_summary.OFF_DEVICE, " ".join(sorted(use.off_device))))


class Verdicts:
    def __init__(self, expected: _expected.ExpectedFailures) -> None:
        self._expected = expected

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        locate = functools.cache(_expected.locate)
        for item in items:
            file, checkout = locate(item.path)
            entry = self._expected.find(f"{file}::{item.nodeid.partition('::')[2]}", checkout)
            item.stash[_TEST] = _Test(entry)
            if entry and entry.error is None:
                item.add_marker(pytest.mark.skip(reason=f"Not run: {entry.reason}"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        started = _device_use.start()
        try:
            yield
        finally:
            item.stash[_TEST].use = _device_use.finish(started)
            # A failure of queued work belongs to the test that queued it.
            _wait_for_devices()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        test = item.stash[_TEST]
        if report.failed:
            test.has_failed = True
            if test.entry:
                message = call.excinfo.exconly() if call.excinfo else report.longreprtext
                _judge_failure(report, message, test.entry)
        elif report.passed and report.when == "call" and test.use:
            _judge_pass(report, test, test.use)
        return report
