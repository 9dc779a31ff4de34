"""Runs the check's processes, and ends those that hang or that outlast the run."""

import collections
import contextlib
import dataclasses
import math
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.gpu_check.layout import ROOT


class OutOfTimeError(Exception):
    """The work has no verdict, and is left for the next run."""


class CheckFailedError(Exception):
    pass


class HungError(CheckFailedError):
    pass


def _family(root: int) -> list[int]:
    """With its descendants, since torchrun's ranks leave the process group."""
    children = collections.defaultdict(list)
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(entry.name))
    family = [root]
    for member in family:
        family += children[member]
    return family


def _signal(processes: list[int], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process, number)


def _has_ended(child: int) -> bool:
    """It is not reaped, so no other process can take its id, or its group's."""
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


@dataclasses.dataclass
class Finished:
    status: int
    output: str

    def ending(self) -> str:
        how = signal.strsignal(-self.status) if self.status < 0 else f"exit status {self.status}"
        lines = self.output.strip().splitlines()
        errors = [line for line in lines if "Error: " in line or "FAILED" in line] or lines
        return "\n".join([f"{how}: {''.join(errors[-1:]).strip()}", *lines[-40:]])

    def require_success(self) -> str:
        if self.status != 0:
            raise CheckFailedError(self.ending())
        return self.output


@dataclasses.dataclass
class Runner:
    """Any thread may use it. Setting `deadline` to 0 stops all that is running."""

    logs: Path
    deadline: float = math.inf

    def run(
        self,
        log: str,
        command: Sequence[object],
        settings: Mapping[str, str],
        patience: float,
        progress: Path | None = None,
    ) -> Finished:
        """It has hung after `patience` seconds, which start anew whenever `progress` grows."""
        if time.monotonic() > self.deadline:
            raise OutOfTimeError
        words = [str(word) for word in command]
        inherited = {name: text for name, text in os.environ.items() if name[:5] != "TENON"}
        path = self.logs / f"{log}.log"
        with path.open("ab", buffering=0) as file:
            assignments = [f"{name}={text}" for name, text in settings.items()]
            file.write(os.fsencode(f"\n$ {shlex.join([*assignments, *words])}\n"))
            start = file.tell()
            child = subprocess.Popen(
                words,
                cwd=ROOT,
                env={**inherited, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **settings},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                process_group=0,
            )
        family = []
        try:
            if hung := not self._wait(child.pid, patience, progress):
                family = _family(child.pid)
                _signal(family, signal.SIGABRT)  # Python then prints each thread's stack.
                time.sleep(1)
        finally:
            _signal([*family, *_family(child.pid), -child.pid], signal.SIGKILL)
            # One that is stuck in the GPU's kernel driver may not die.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)
        output = path.read_bytes()[start:].decode(errors="replace")
        if hung:
            raise HungError(f"it hung: there was no result in {patience:.0f} s\n{output[-4000:]}")
        return Finished(child.returncode, output)

    def _wait(self, child: int, patience: float, progress: Path | None) -> bool:
        since, size = time.monotonic(), 0
        while not _has_ended(child):
            now = time.monotonic()
            if now > self.deadline:
                raise OutOfTimeError
            if progress and progress.stat().st_size > size:
                since, size = now, progress.stat().st_size
            if now > since + patience:
                return False
            time.sleep(0.05)
        return True
