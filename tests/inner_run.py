"""Runs pytest from inside a test, and says what that run left out.

An exit status of 0 does not show that anything was tested, since a skip is not a failure.
"""

import collections
import dataclasses
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

_PROPERTY = "inner run"


@dataclasses.dataclass
class InnerRun:
    """Tests are named as `dotted.module::test[parameters]`."""

    status: int
    output: str
    passed: list
    failed: list
    skipped: dict  # The reason for each.

    def counts(self):
        reasons = collections.Counter(self.skipped.values()).most_common()
        return "\n".join(
            [f"{len(self.passed)} passed, {len(self.failed)} failed, {len(self.skipped)} skipped"]
            + [f"{count:7} skipped: {reason}" for reason, count in reasons]
        )

    def show_in_summary(self, request):
        """Properties reach the summary from xdist's workers too."""
        request.node.user_properties.append((_PROPERTY, self.counts()))

    def require_success(self):
        if self.status != 0:
            pytest.fail(f"The inner run exited with {self.status}:\n{self.output}", pytrace=False)
        if not self.passed:
            pytest.fail(f"The inner run ran nothing:\n{self.counts()}", pytrace=False)

    def require_only_skips(self, expected):
        """Each skip's reason must match one of the patterns."""
        _refuse(
            "These tests should have run, and were skipped:",
            [f"{test}: {why}" for test, why in self.skipped.items() if not _matches(why, expected)],
        )

    def require_each_to_run(self, paths, excuses):
        """Each path must have a test that passed, or one skipped for one of the `excuses`."""
        tests = self.passed + [test for test, why in self.skipped.items() if _matches(why, excuses)]
        _refuse(
            "These files are listed, and ran nothing:",
            [path for path in paths if not any(_is_in(test, path) for test in tests)],
        )

    def require_skips_to_run_in(self, other, excuses):
        """What this run skipped must pass in the other, unless it has one of the `excuses`."""
        _refuse(
            "These tests run on no driver:",
            [
                f"{test}: {why}; {other.skipped.get(test, 'it is not listed for the others')}"
                for test, why in self.skipped.items()
                if test not in other.passed and not _matches(why, excuses)
            ],
        )


def _matches(reason, patterns):
    return any(re.search(pattern, reason) for pattern in patterns)


def _is_in(test, path):
    module = path.removesuffix(".py").replace("/", ".")
    return test.startswith((f"{module}.", f"{module}::"))


def _refuse(complaint, items):
    if items:
        pytest.fail("\n  ".join([complaint, *items]), pytrace=False)


def run_pytest(*arguments, folder, environment):
    """Paths in `arguments`, and the names of the tests, are relative to `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        options = ["-q", "--tb=short", "-rfE", f"--rootdir={folder}", f"--junitxml={report}"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *arguments],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        # A run that crashed has written no report.
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
    run = InnerRun(done.returncode, done.stdout, [], [], {})
    for case in cases:
        test = f"{case.get('classname')}::{case.get('name')}"
        if case.find("failure") is not None or case.find("error") is not None:
            run.failed.append(test)
        elif (skip := case.find("skipped")) is not None:
            run.skipped[test] = skip.get("message")
        else:
            run.passed.append(test)
    return run


def pytest_terminal_summary(terminalreporter):
    lines = [
        f"{report.nodeid}: {counts}"
        for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
        for name, counts in getattr(report, "user_properties", [])
        if name == _PROPERTY and report.when == "call"
    ]
    if lines:
        terminalreporter.section("inner runs")
        terminalreporter.line("\n".join(sorted(lines)))
