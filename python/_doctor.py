"""Examines the installation from outside, so that a crash or a hang is a finding too."""

import concurrent.futures
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from torch_tenon import _drivers, _loader
from torch_tenon._build import TORCH_VERSION
from torch_tenon._name import DEVICE
from torch_tenon._version import __version__

_PATIENCE_SECONDS = 120

Report = dict[str, Any]


class _CheckFailedError(Exception):
    pass


def _cause(status: int, output: str) -> str:
    if status < 0:
        return f"the process was killed by signal {-status} ({signal.strsignal(-status)})"
    # torch.distributed puts the rank before each line of a traceback.
    errors = re.findall(r"^(?:\[rank\d+\]: )?[\w.]*(?:Error|Exception): (.*)", output, re.MULTILINE)
    return str((errors or output.splitlines() or [f"the process exited with {status}"])[-1])


def _check(driver: str, *arguments: str, give_up: threading.Event | None = None) -> Report:
    """Runs one of _doctor_checks's checks. Returns nothing if `give_up` is set first."""
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile() as log:
        code = "from torch_tenon._doctor_checks import main; main()"
        child = subprocess.Popen(
            [sys.executable, "-c", code, result.name, *arguments],
            env={"GLOO_SOCKET_IFNAME": "lo", **os.environ, "TENON_DRIVER": driver},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while child.poll() is None:
                if give_up is not None and give_up.is_set():
                    return {}
                if time.monotonic() > deadline:
                    raise _CheckFailedError(f"there was no answer in {_PATIENCE_SECONDS} s")
                time.sleep(0.02)
        finally:
            child.kill()
            child.wait()
        answer = result.read()
        if child.returncode != 0 or not answer:
            log.seek(0)
            raise _CheckFailedError(_cause(child.returncode, log.read().decode(errors="replace")))
        return dict(json.loads(answer))


def _unusable(why: object) -> Report:
    return {"usable": False, "why_not": str(why), "devices": [], "notes": []}


def _examine_driver(driver: str) -> Report:
    try:
        return _check(driver, "driver")
    except _CheckFailedError as failure:
        return _unusable(failure)


def _self_test(driver: str) -> Report:
    failed = threading.Event()

    def run_rank(rank: int) -> Report:
        try:
            return _check(driver, "self_test", str(rank), str(store), give_up=failed)
        except _CheckFailedError as failure:
            failed.set()
            return {"failure": f"rank {rank}: {failure}"}

    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(2) as pool:
        store = Path(folder, "store")
        ranks = list(pool.map(run_rank, range(2)))
    failure = "; ".join(rank["failure"] for rank in ranks if "failure" in rank)
    return {"passed": [], "warnings": [], **ranks[0], "failure": failure}


def examine() -> Report:
    chosen = _loader.chosen_driver()
    versions = {
        "torch_tenon": __version__,
        "python": platform.python_version(),
        "torch_built_against": TORCH_VERSION,
        "torch_found": None,
    }
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["torch_found"] = importlib.metadata.version("torch")
    try:
        plugin = _check(chosen, "plugin")
        versions["torch_found"] = plugin["torch"]
    except _CheckFailedError as failure:
        plugin = {"driver": _unusable(failure), "patches": []}

    if advice := _drivers.advice_on_installed():
        plugin["driver"]["notes"].append(advice)
    drivers, self_test = {chosen: plugin["driver"]}, None
    others = [name for name in _drivers.driver_names() if name != chosen]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        examined = pool.map(_examine_driver, others)
        if drivers[chosen]["usable"]:
            self_test = _self_test(chosen)
        drivers.update(zip(others, examined, strict=True))

    faults = [] if drivers[chosen]["usable"] else [drivers[chosen]["why_not"]]
    if self_test and self_test["failure"]:
        faults.append(f"The self-test failed on {self_test['failure']}")
    skipped = [patch for patch in plugin["patches"] if patch["state"] == "skipped"]
    faults += [f"The patch {patch['name']} was skipped: {patch['detail']}" for patch in skipped]
    return {
        "versions": versions,
        "chosen_driver": chosen,
        "drivers": drivers,
        "patches": plugin["patches"],
        "self_test": self_test,
        "faults": faults,
    }


def state_of(patch: Report) -> str:
    return f"{patch['state']} ({patch['detail']})".removesuffix(" ()")


def _kernels_of(driver: Report) -> str:
    if not driver.get("has_compiler"):
        return "its own" if driver["has_kernels"] else "none, so the CPU computes"
    return "its own, and portable ones for the rest" if driver["has_kernels"] else "portable"


def _driver_lines(driver: Report) -> list[str]:
    if not driver["usable"]:
        return [f"not usable: {driver['why_not']}"]
    major, minor = driver["abi"]
    return [
        f"usable: version {driver['version']}, ABI {major}.{minor}, {driver['path']}",
        f"kernels: {_kernels_of(driver)}",
        f"collectives: {'its own' if driver['has_collectives'] else 'none, so Gloo serves them'}",
        *(
            f"{DEVICE}:{index}: {device['name']}, {device['total_memory'] / 2**30:.1f} GiB"
            for index, device in enumerate(driver["devices"])
        ),
        *(f"note: {note}" for note in driver["notes"]),
    ]


def _self_test_lines(test: Report | None) -> list[str]:
    if test is None:
        return ["not run, for want of a usable driver"]
    if test["failure"]:
        return [f"failed on {test['failure']}"]
    return [f"passed: {', '.join(test['passed'])}", *test["warnings"]]


def render(report: Report) -> str:
    versions = report["versions"]
    sections = {
        "Versions": [
            f"torch_tenon {versions['torch_tenon']} on Python {versions['python']}",
            f"torch: built against {versions['torch_built_against']}, "
            f"found {versions['torch_found'] or 'none'}",
        ]
    }
    for name, driver in report["drivers"].items():
        note = " (chosen)" if name == report["chosen_driver"] else ""
        sections[f"Driver {name}{note}"] = _driver_lines(driver)
    patches = [f"{patch['name']}: {state_of(patch)}" for patch in report["patches"]]
    sections["Patches"] = patches or ["unknown, since the plugin did not load"]
    sections["Self-test on two ranks"] = _self_test_lines(report["self_test"])
    sections["Faults"] = report["faults"] or ["none"]
    return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())
