"""Checks the CUDA driver on a GPU. Run it from the bundle that `./dev gpu-bundle` packs.

It does the most valuable parts first, stops in time, and packs one report. Run again, it goes on
where it stopped. The exit status is 0 if all passed, 1 if something failed, 2 if nothing could run,
and 3 if time ran out with no failure.
"""

import argparse
import math
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from tools.gpu_check import prepare
from tools.gpu_check.build import BUILDS
from tools.gpu_check.jobs import Target, run_stage, target_of, with_settings
from tools.gpu_check.layout import CONFORMANCE, DRIVER, ROOT
from tools.gpu_check.parts import PARTS
from tools.gpu_check.processes import CheckFailedError, OutOfTimeError, Runner
from tools.gpu_check.report import FAILED, UNFINISHED, BadReportError, Report

# For ending the processes and packing the report.
_CLOSING_SECONDS = 10


def _minutes(text: str) -> float:
    if not float(text) > 0:
        raise ValueError
    return float(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, path = parser.add_argument, lambda text: Path(text).absolute()
    add("--only", action="append", choices=PARTS, help="run this part; may be repeated")
    add(
        "--minutes", type=_minutes, help="be done by then (default: 9, and no limit in a rehearsal)"
    )
    add("--logs", type=path, default=ROOT / "logs", metavar="DIR", help="for results and output")
    add("--report", type=path, metavar="FILE", help="the archive (default: DIR/report.tar.gz)")
    add("--resume", type=path, metavar="FILE", help="go on from an earlier run's archive")
    add("--again", action="store_true", help="forget the earlier results of the parts that run")
    add("--build", action="append", choices=BUILDS, default=[], help="build this first")
    add("--rehearse", type=path, metavar="DRIVER.so", help="try this script on another driver")
    args = parser.parse_args()
    args.report = args.report or args.logs / "report.tar.gz"
    args.minutes = args.minutes or (math.inf if args.rehearse else 9)
    return args


def _target(rehearsed: Path | None) -> Target:
    if not CONFORMANCE.exists():
        raise CheckFailedError("this is no bundle. Make one with ./dev gpu-bundle, and unpack it")
    if rehearsed:
        target = target_of(rehearsed, str(rehearsed), rehearsal=True)
        return with_settings(target, EMULATED_GPUS=os.environ.get("EMULATED_GPUS", "1"))
    if not DRIVER.exists():
        raise CheckFailedError(f"there is no {DRIVER}. Build Tenon where there is a CUDA toolkit")
    return target_of(DRIVER, "cuda", rehearsal=False)


def _check(args: argparse.Namespace, names: list[str], runner: Runner, report: Report) -> None:
    start = time.monotonic()
    for binary in args.build:
        prepare.build(binary, runner, report)
    target = prepare.prepare(_target(args.rehearse), runner, report)
    report.start(prepare.identity(target), forgetting=names * args.again)
    report.facts["starting"] = f"{time.monotonic() - start:.0f} s"
    parts = {name: PARTS[name](target) for name in names}
    for name, stages in parts.items():
        report.plan(name, [job for stage in stages for job in stage.actions])
    for last in (False, True):
        for name, stages in parts.items():
            for stage in stages:
                waiting = not all(report.is_done(name, job) for job in stage.actions)
                if waiting and time.monotonic() < runner.deadline:
                    print(f"{time.monotonic() - start:4.0f} s: {name} ...", flush=True)
                    run_stage(name, stage, runner, report, last)
                    report.pack(args.report, list(PARTS))


def main() -> int:
    args = _arguments()
    names = [name for name in PARTS if name in (args.only or PARTS)]
    runner = Runner(args.logs, time.monotonic() + 60 * args.minutes - _CLOSING_SECONDS)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: setattr(runner, "deadline", 0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        report = Report(args.logs, args.rehearse is not None, args.resume)
    except (BadReportError, OSError) as error:
        print(f"No check can run: {error}")
        return 2
    try:
        _check(args, names, runner, report)
        verdicts = {report.verdict(name) for name in names}
        status = 1 if FAILED in verdicts else 3 if UNFINISHED in verdicts else 0
    except OutOfTimeError:
        status = 3
    except (CheckFailedError, OSError, subprocess.CalledProcessError) as error:
        report.facts["no check can run"], status = str(error), 2
    try:
        report.pack(args.report, list(PARTS))
    except OSError as error:
        print(f"{report.summary(names)}The report cannot be written: {error}")
        return 2
    print(f"{report.summary(names)}The report is {args.report}")
    if any(report.has_work_left(name) for name in names) and status != 2:
        print("To go on, run this again. On another machine, bring the report, and add --resume.")
    return status


if __name__ == "__main__":
    sys.exit(main())
