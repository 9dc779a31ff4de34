"""Counts the results, in the process to which the workers report."""

import collections
import re
from collections.abc import Iterator

import pytest

OFF_DEVICE = "operators on the CPU's kernels"
MAY_FAIL = "listed as failing sometimes"
UNEXPECTED_PASS = "[XPASS(strict)] "

_KINDS = ("passed", "failed", "passed unexpectedly", "failed as expected", "skipped")
_HEADINGS = {
    "skipped": "Skipped:",
    "failed as expected": "Failed as expected:",
    "passed": f"Passed, although {MAY_FAIL}:",
}


def _classify(report: pytest.TestReport | pytest.CollectReport) -> tuple[str, str]:
    """The kind of a result, and its reason if it has one."""
    if report.failed:
        # The second is for a test that PyTorch itself expects to fail.
        passed = any(
            sign in report.longreprtext for sign in (UNEXPECTED_PASS, "Unexpected success")
        )
        return "passed unexpectedly" if passed else "failed", ""
    if report.passed:
        return "passed", str(dict(getattr(report, "user_properties", ())).get(MAY_FAIL, ""))
    if hasattr(report, "wasxfail"):
        return "failed as expected", report.wasxfail or "PyTorch expects it to fail on CUDA."
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return "skipped", re.sub(r"^Skipped: ", "", reason).partition("\n")[0] or "No reason is given."


class Summary:
    def __init__(self, title: str) -> None:
        self._title = title
        self._results: dict[str, tuple[str, str]] = {}
        self._off_device: dict[str, list[str]] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._results[report.nodeid] = _classify(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A test counts once, and as failed if any of its phases or subtests failed."""
        if report.passed and report.when != "call":
            return
        if self._results.get(report.nodeid, ("", ""))[0] != "failed":
            self._results[report.nodeid] = _classify(report)
        if operators := dict(report.user_properties).get(OFF_DEVICE):
            self._off_device[report.nodeid] = str(operators).split()

    def _lines(self) -> Iterator[str]:
        for kind, heading in _HEADINGS.items():
            reasons = collections.Counter(
                why for each, why in self._results.values() if each == kind and why
            )
            if reasons:
                yield heading
                yield from (f"{count:7}  {why}" for why, count in reasons.most_common())
        helped = [ops for t, ops in self._off_device.items() if self._results[t][0] == "passed"]
        if helped:
            yield f"{len(helped)} of the tests that passed ran {OFF_DEVICE}, most often:"
            operators = collections.Counter(op for ops in helped for op in ops)
            yield from (f"{count:7}  {op}" for op, count in operators.most_common(10))
        files = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        for test, (kind, _) in self._results.items():
            files[test.partition("::")[0]][kind] += 1
        for file, counts in sorted(files.items()):
            yield f"{file}: " + ", ".join(f"{counts[kind]} {kind}" for kind in _KINDS)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._results:
            terminalreporter.section(self._title)
            terminalreporter.line("\n".join(self._lines()))
