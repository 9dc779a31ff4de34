"""Reads the lists of expected failures. docs/pytorch-tests.md gives their format."""

import dataclasses
import functools
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from torch_tenon import _device

BUILT_IN = tuple(
    Path(__file__).with_name(f"{name}.toml") for name in ("expected", "expected_distributed")
)

_FIELDS = {
    **dict.fromkeys(("reason", "error", "checkout", "torch"), str),
    **dict.fromkeys(("sometimes", "synchronous", "run"), bool),
    "tests": list,
}


@dataclasses.dataclass(frozen=True)
class Entry:
    file: Path
    reason: str
    tests: re.Pattern[str]
    error: re.Pattern[str] | None
    """What the failure must say, so that no other hides behind it. None if the test is not run."""
    sometimes: bool
    """Whether it may pass, with another driver or with other random numbers."""


def _minor(version: str) -> str:
    return ".".join(version.strip().split(".")[:2])


def locate(file: Path) -> tuple[str, str | None]:
    """A test file's name in the lists, and its checkout's minor version if that can be found."""
    for folder in file.parents:
        if folder.name == "test" and (version := folder.with_name("version.txt")).is_file():
            return file.relative_to(folder).as_posix(), _minor(version.read_text())
    return file.name, None


def _check(fields: Any) -> None:
    if not isinstance(fields, dict):
        raise ValueError("it must be a table, under [[failure]]")
    for key, value in fields.items():
        if key not in _FIELDS:
            raise ValueError(f"{key!r} is not one of {', '.join(_FIELDS)}")
        if not isinstance(value, _FIELDS[key]):
            raise ValueError(f"{key!r} must be a {_FIELDS[key].__name__}")
    for key in ("reason", "tests", *(["error"] if fields.get("run", True) else [])):
        if not fields.get(key):
            raise ValueError(f"it has no {key!r}")
    if not all(isinstance(test, str) for test in fields["tests"]):
        raise ValueError("each of its 'tests' must be a str")


def _entry(file: Path, fields: dict[str, Any]) -> Entry:
    # Not fnmatch, to which the brackets of a test's parameters mean something else.
    tests = "|".join(re.escape(test).replace(r"\*", ".*") for test in fields["tests"])
    error = re.compile(fields["error"], re.DOTALL) if fields.get("run", True) else None
    reason = " ".join(fields["reason"].split())
    return Entry(file, reason, re.compile(tests), error, fields.get("sometimes", False))


def _read(file: Path) -> Iterator[tuple[Entry, dict[str, Any]]]:
    where = str(file)
    try:
        content = tomllib.loads(file.read_text())
        failures = content.pop("failure", [])
        if content or not isinstance(failures, list):
            raise ValueError("it may hold only [[failure]] tables")
        for number, fields in enumerate(failures, 1):
            where = f"{file}, entry {number}"
            _check(fields)
            yield _entry(file, fields), fields
    except (OSError, ValueError, re.error) as error:
        raise ValueError(f"cannot use the expected failures of {where}: {error}") from None


@functools.cache
def _is_synchronous() -> bool:
    """Whether work is done when its call returns. A busy machine can make one try look so."""
    for _ in range(5):
        _device._sleep(50_000_000)
        is_done = _device.current_stream().query()
        _device.synchronize()
        if not is_done:
            return False
    return True


def _applies(fields: dict[str, Any], checkout: str | None) -> bool:
    versions = {"checkout": checkout, "torch": _minor(str(torch.__version__))}
    if any(_minor(fields[key]) != version for key, version in versions.items() if key in fields):
        return False
    return "synchronous" not in fields or fields["synchronous"] == _is_synchronous()


class ExpectedFailures:
    def __init__(self, files: Iterable[Path]) -> None:
        """Of two entries for one test, that of the earlier file holds."""
        self._entries = [each for file in files for each in _read(file)]

    def find(self, test: str, checkout: str | None) -> Entry | None:
        for entry, fields in self._entries:
            if entry.tests.fullmatch(test) and _applies(fields, checkout):
                return entry
        return None
