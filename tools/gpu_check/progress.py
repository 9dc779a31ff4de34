"""A pytest plugin that keeps each test's result as it comes, so that a later run can go on."""

import contextlib
import json
import os
import zlib
from pathlib import Path

import pytest

from tools.gpu_check.report import ABSENT, FAILED, PASSED

_LONGEST = 6000


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.addoption
    add("--results", help="the file that gets a line of JSON for each result")
    add("--leave-out", help="a file that lists the tests that have run, as JSON")
    add("--sample", action="append", default=[], metavar="PATH:N", help="run one in N of these")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    done = set(json.loads(Path(config.option.leave_out).read_text()))
    samples = [each.split(":") for each in config.option.sample]

    def is_wanted(test: str) -> bool:
        steps = [int(step) for path, step in samples if test.startswith(path)]
        return test not in done and all(zlib.crc32(test.encode()) % step == 0 for step in steps)

    items[:] = [item for item in items if is_wanted(item.nodeid)]


def _detail(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    first = " ".join((crash.message if crash else report.longreprtext).split())[:300]
    printed = [f"--- {title}\n{text[-_LONGEST:]}" for title, text in report.sections]
    return "\n".join([first, report.longreprtext[-_LONGEST:], *printed])


class _Recorder:
    """In the process that hears from all the workers, also of their crashes."""

    def __init__(self, path: str) -> None:
        self._path, self._failed = path, set[str]()

    def _write(self, test: str, verdict: str, detail: str) -> None:
        if test in self._failed:
            return
        if verdict == FAILED:
            self._failed.add(test)
        with open(self._path, "a") as file:
            print(json.dumps([test, verdict, detail]), file=file)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(report.nodeid, FAILED, _detail(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._write(report.nodeid, FAILED, _detail(report))
        elif report.skipped:
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self._write(report.nodeid, ABSENT, why)
        elif report.when == "call":
            self._write(report.nodeid, PASSED, f"{report.duration:.1f} s")


class _Sentry:
    """A fault on a GPU spoils its process for good. The worker then makes way for a new one."""

    failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.failed |= report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if not self.failed:
            return
        import torch

        self.failed = False
        # The first attempt may only collect a late failure that the test left behind.
        for _ in range(2):
            with contextlib.suppress(Exception):
                torch.ones(1).to("tenon").cpu()
                return
        os._exit(1)


def pytest_configure(config: pytest.Config) -> None:
    in_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_Sentry() if in_worker else _Recorder(config.option.results))
