"""A part of the check is a list of stages, and a stage is jobs that may run side by side."""

import concurrent.futures
import dataclasses
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from tools.gpu_check.layout import PACKAGE
from tools.gpu_check.processes import CheckFailedError, Finished, HungError, OutOfTimeError, Runner
from tools.gpu_check.report import ABSENT, FAILED, PASSED, Report

CORES = len(os.sched_getaffinity(0))
# A stage in which so many jobs have hung waits until all the others have had their turn.
_MOST_HANGS = 2


class AbsentError(Exception):
    """This machine lacks what the job needs, and that is no fault."""


@dataclasses.dataclass
class Target:
    """A driver, with the variables that its processes need."""

    library: Path
    settings: dict[str, str]
    rehearsal: bool
    gpus: int = 1


@dataclasses.dataclass
class Job:
    """What an action is given."""

    part: str
    name: str
    runner: Runner
    report: Report

    def run(
        self, target: Target, *command: object, patience: float, progress: Path | None = None
    ) -> Finished:
        # A rehearsal computes and compiles on the CPU.
        patience *= 8 if target.rehearsal else 1
        log = f"{self.part}-{self.name}"
        return self.runner.run(log, command, target.settings, patience, progress)

    def python(
        self, target: Target, *arguments: object, patience: float, progress: Path | None = None
    ) -> Finished:
        return self.run(target, sys.executable, *arguments, patience=patience, progress=progress)

    def record(self, item: str, verdict: str, detail: str) -> None:
        self.report.record(self.part, self.name, item, verdict, detail)


@dataclasses.dataclass
class Stage:
    """An action returns a line about its result, or raises CheckFailedError."""

    actions: dict[str, Callable[[Job], str]]
    lanes: int = 1


def with_settings(target: Target, **settings: str) -> Target:
    return dataclasses.replace(target, settings={**target.settings, **settings})


def target_of(library: Path, driver: str, rehearsal: bool) -> Target:
    paths = [str(PACKAGE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"TENON_DRIVER": driver, "PYTHONPATH": os.pathsep.join(paths)}
    return Target(library, {**settings, "GLOO_SOCKET_IFNAME": "lo"}, rehearsal)


def run_stage(part: str, stage: Stage, runner: Runner, report: Report, last: bool) -> None:
    """Runs the jobs that have no verdict. Unless this is their `last` turn, some may be left."""
    hangs: list[str] = []

    def attempt(name: str) -> None:
        if report.is_done(part, name) or (len(hangs) >= _MOST_HANGS and not last):
            return
        job = Job(part, name, runner, report)
        try:
            verdict, detail = PASSED, stage.actions[name](job)
        except OutOfTimeError:
            return
        except AbsentError as absence:
            verdict, detail = ABSENT, str(absence)
        except CheckFailedError as failure:
            verdict, detail = FAILED, str(failure)
            if isinstance(failure, HungError):
                hangs.append(name)
        except Exception as error:
            verdict, detail = FAILED, f"the check itself broke: {error!r}\n{traceback.format_exc()}"
        if any(each.verdict == FAILED for each in report.items(part, name)):
            verdict = FAILED
        job.record("", verdict, detail)

    start = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(stage.lanes) as pool:
        list(pool.map(attempt, stage.actions))
    report.spend(part, time.monotonic() - start)
