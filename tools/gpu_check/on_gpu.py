"""Checks the CUDA driver's targets on a GPU. Run it from the bundle that `./dev gpu-bundle` packs.

It builds what each check needs, and keeps it for the next run. The exit status is 0 if the checks
passed, 1 if one failed, and 2 if they could not run.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tools.gpu_check import build, toolkit

LEAST_SPEED = 0.9
DEVICE_TESTS = ["tests/device", "tests/ops", "tests/amp", "tests/cuda/test_as_the_device.py"]


class CheckFailedError(Exception):
    pass


class Checks:
    """Each check returns a line about its result, or raises CheckFailedError."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.logs: Path = args.logs
        self.rehearsal = args.rehearse is not None
        self.driver: Path = args.rehearse or build.DRIVER
        self.devices = 0

    def _run(self, log: str, *command: object, **settings: str) -> str:
        """Returns the last line that the command printed, not counting its warnings."""
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith("TENON")
        }
        path, errors = self.logs / f"{log}.log", self.logs / f"{log}.errors"
        with path.open("w") as file, errors.open("w") as warnings:
            done = subprocess.run(
                [str(word) for word in command],
                cwd=build.ROOT,
                env={**inherited, **settings},
                stdout=file,
                stderr=warnings,
                check=False,
            )
        lines = path.read_text(errors="replace").strip().splitlines() or [""]
        if done.returncode != 0:
            complaints = errors.read_text(errors="replace").strip().splitlines()
            ending = [f"see {path} and {errors.name}, which end:", *lines[-8:], *complaints[-8:]]
            raise CheckFailedError("\n  ".join(ending))
        return lines[-1]

    def _python(self, log: str, *arguments: object, **settings: str) -> str:
        paths = [str(build.PACKAGE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        driver = str(self.driver) if self.rehearsal else "cuda"
        settings |= {"TENON_DRIVER": driver, "PYTHONPATH": os.pathsep.join(paths)}
        if self.devices:
            settings["TENON_DEVICE_COUNT"] = str(self.devices)
        return self._run(log, sys.executable, *arguments, **settings)

    def start(self) -> None:
        self._run("start", build.CONFORMANCE, "--only=driver.starts", self.driver)

    def count_devices(self) -> None:
        """The tests need two devices, which may share a GPU."""
        code = "import torch, torch_tenon; print(torch.tenon.device_count())"
        gpus = int(self._python("devices", "-W", "ignore", "-c", code))
        if gpus < 2:
            print("With one GPU, NCCL is checked on one rank only, and Gloo serves two.")
        self.devices = max(gpus, 2)

    def conformance(self) -> str:
        return self._run("conformance", build.CONFORMANCE, "--timeout=180", self.driver)

    def tests(self) -> str:
        options = ["-m", "pytest", "-q", "-m", "not sweep", *DEVICE_TESTS]
        return self._python("tests", *options, TENON_STAGING="quiet")

    def staging(self) -> str:
        """Stricter than the target: no step may stage, nor may saving, resuming or sampling."""
        options = ["examples/train_fsdp.py", "--steps=6", "--sample=4", "--dropout=0.1"]
        options += ["--width=32", "--layers=1", "--context=8"] * self.rehearsal
        for precision in ("bf16",) if self.rehearsal else ("fp32", "bf16", "fp16"):
            with tempfile.TemporaryDirectory() as folder:
                chosen = [f"--precision={precision}", f"--checkpoint-dir={folder}"]
                self._python(f"staging-{precision}", *options, *chosen, TENON_STAGING="error")
        return "the FSDP example staged nothing"

    def speed(self) -> str:
        step = [Path(__file__).with_name("step.py"), *["--tiny"] * self.rehearsal]
        peer = "cpu" if self.rehearsal else "cuda"
        ours = json.loads(self._python("speed-tenon", *step, "tenon"))
        theirs = json.loads(self._run(f"speed-{peer}", sys.executable, *step, peer))
        pairs = zip(ours["losses"], theirs["losses"], strict=True)
        if not all(math.isclose(a, b, rel_tol=0.03, abs_tol=0.05) for a, b in pairs):
            raise CheckFailedError(f"the losses differ: {ours['losses']}, {theirs['losses']}")
        if self.rehearsal:
            return "the losses agree with the CPU's; a rehearsal judges no speed"
        ratio = theirs["seconds"] / ours["seconds"]
        result = (
            f"{ratio:.2f}x torch.cuda: {ours['seconds'] * 1e3:.1f} ms a step against "
            f"{theirs['seconds'] * 1e3:.1f} ms, with the same losses"
        )
        if ratio < LEAST_SPEED:
            raise CheckFailedError(f"{result}. The target is {LEAST_SPEED}x")
        return result


def _timed(doing: str, action: Callable[[], None]) -> None:
    print(f"{doing} ...", end=" ", flush=True)
    start = time.monotonic()
    action()
    print(f"{time.monotonic() - start:.0f} s", flush=True)


def _prepare(checks: Checks, names: list[str]) -> None:
    if not build.BUNDLED.is_dir():
        raise build.BuildError("this is no bundle. Make one with ./dev gpu-bundle, and unpack it")
    if not checks.rehearsal:
        found = toolkit.find()
        if found is None:
            raise build.BuildError(toolkit.NONE_FOUND)
        for name, there in {"cuDNN": found.has_cudnn, "NCCL": found.has_nccl}.items():
            print(f"{name} was {'found' if there else 'NOT found, and is left out'}.")
        _timed("Building the driver", lambda: build.build_driver(found))
    _timed("Building the conformance tool", build.build_conformance)
    checks.start()
    if names != ["conformance"]:
        _timed("Building the plugin", build.build_plugin)
        checks.count_devices()


def main() -> int:
    every = ["conformance", "tests", "staging", "speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=every, help="run this check; may be repeated")
    add("--logs", type=Path, default=build.ROOT / "logs", metavar="DIR", help="for their output")
    add("--rehearse", type=Path, metavar="DRIVER.so", help="try this script on another driver")
    args = parser.parse_args()
    args.logs, args.rehearse = args.logs.absolute(), args.rehearse and args.rehearse.absolute()
    checks, names, failed = Checks(args), args.only or every, False
    try:
        args.logs.mkdir(parents=True, exist_ok=True)
        _prepare(checks, names)
    except (build.BuildError, CheckFailedError, ImportError, OSError) as error:
        print(f"\nNo check can run: {error}")
        return 2
    for name in names:
        try:
            print(f"passed  {name}: {getattr(checks, name)()}", flush=True)
        except CheckFailedError as failure:
            print(f"FAILED  {name}: {failure}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
