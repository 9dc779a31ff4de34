"""Reads the lists of expected failures. docs/pytorch-tests.md gives their format."""

import dataclasses
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

BUILT_IN = tuple(
    Path(__file__).with_name(f"{name}.toml") for name in ("expected", "expected_distributed")
)

_FIELDS = {"reason": str, "tests": list, "error": str, "run": bool, "checkout": str, "torch": str}


@dataclasses.dataclass(frozen=True)
class Entry:
    file: Path
    reason: str
    tests: re.Pattern[str]
    error: re.Pattern[str] | None
    """What the failure must say, so that no other hides behind it. None if the test is not run."""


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
    error = re.compile(fields["error"]) if fields.get("run", True) else None
    return Entry(file, " ".join(fields["reason"].split()), re.compile(tests), error)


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


class ExpectedFailures:
    def __init__(self, files: Iterable[Path]) -> None:
        """Of two entries for one test, that of the earlier file holds."""
        installed = _minor(str(torch.__version__))
        self._entries = [
            (entry, fields.get("checkout"))
            for file in files
            for entry, fields in _read(file)
            if _minor(fields.get("torch", installed)) == installed
        ]

    def find(self, test: str, checkout: str | None) -> Entry | None:
        for entry, version in self._entries:
            if (version is None or _minor(version) == checkout) and entry.tests.fullmatch(test):
                return entry
        return None
