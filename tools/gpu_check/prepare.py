"""Sees that the driver starts and the plugin loads, and notes what they run on."""

import hashlib
import importlib.metadata
import json
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from tools.gpu_check.conformance import for_the_tool
from tools.gpu_check.jobs import CORES, Target, with_settings
from tools.gpu_check.layout import BUNDLED, CONFORMANCE, PACKAGE, PLUGIN, ROOT
from tools.gpu_check.processes import CheckFailedError, Finished, Runner
from tools.gpu_check.report import Report

_PROBE = """
import importlib.metadata, json, torch, torch_tenon
torch.tenon.init()
count = torch.tenon.device_count()
device = torch.tenon.get_device_properties(0)
wheels = {f"{each.name} {each.version}" for each in importlib.metadata.distributions()}
print("Found:", json.dumps([count, {
    "device": f"{count} x {device.name}, {device.total_memory / 2**30:.0f} GiB",
    "torch": torch.__version__,
    "wheels": ", ".join(sorted(each for each in wheels if each.startswith(WANTED))),
}]))
""".replace(
    "WANTED", repr(("nvidia-cublas", "nvidia-cuda-nvrtc", "nvidia-cudnn", "nvidia-nccl", "triton"))
)
_MISFITS = ("torch_tenon was built for torch", "torch_tenon cannot load its extension")


def _digest(files: Iterable[Path], *more: str) -> str:
    digest = hashlib.sha256(repr(more).encode())
    for file in sorted(filter(Path.is_file, files)):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def identity(target: Target) -> str:
    """It changes with whatever a fix could change."""
    scripts = [
        file
        for each in (PACKAGE, ROOT / "tests", ROOT / "tools", ROOT / "examples")
        for file in each.rglob("*.py")
    ]
    return _digest([*scripts, PLUGIN, CONFORMANCE, *target.library.parent.glob("*.so*")])


def build(binary: str, runner: Runner, report: Report) -> None:
    if not BUNDLED.is_dir():
        raise CheckFailedError(
            f"only a bundle can build the {binary}. Make one with ./dev gpu-bundle"
        )
    print(f"Building the {binary} ...", flush=True)
    start = time.monotonic()
    command = [sys.executable, "-m", "tools.gpu_check.build", binary]
    runner.run("build", command, {}, patience=7200).require_success()
    report.facts[f"building the {binary}"] = f"{time.monotonic() - start:.0f} s"


def _fit_plugin(runner: Runner, report: Report) -> None:
    """The report takes the plugin along, so that a bare machine need not build it again."""
    torch = importlib.metadata.version("torch")
    sources = [file for pattern in ("*.cc", "*.h", "*.cl") for file in ROOT.rglob(pattern)]
    apart = [BUNDLED, ROOT / "drivers/cuda", ROOT / "tests"]
    sources = [file for file in sources if not any(map(file.is_relative_to, apart))]
    key = _digest(sources, torch, sys.version)
    kept = {
        each: report.logs / f"plugin-{key}{each.suffix}" for each in (PLUGIN, PACKAGE / "_build.py")
    }
    if all(copy.exists() for copy in kept.values()):
        for file, copy in kept.items():
            shutil.copyfile(copy, file)
        return
    build("plugin", runner, report)
    for stale in report.logs.glob("plugin-*"):
        stale.unlink()
    for file, copy in kept.items():
        shutil.copyfile(file, copy)


def prepare(target: Target, runner: Runner, report: Report) -> Target:
    """Raises CheckFailedError if no part could run."""

    def run(*command: object, on: Target = target) -> Finished:
        return runner.run("start", command, on.settings, patience=600 if on.rehearsal else 120)

    report.facts["machine"] = (
        f"{CORES} cores, {platform.platform()}, Python {platform.python_version()}"
    )
    if shutil.which("nvidia-smi") and not target.rehearsal:
        query = "--query-gpu=name,driver_version,memory.used,compute_mode"
        report.facts["nvidia-smi"] = run(
            "nvidia-smi", query, "--format=csv,noheader"
        ).output.strip()
    run(
        CONFORMANCE, "--only=driver.starts", target.library, on=for_the_tool(target)
    ).require_success()
    done = run(sys.executable, "-c", _PROBE)
    if done.status != 0 and BUNDLED.is_dir() and any(text in done.output for text in _MISFITS):
        _fit_plugin(runner, report)
        done = run(sys.executable, "-c", _PROBE)
    gpus, facts = json.loads(done.require_success().partition("Found:")[2].splitlines()[0])
    report.facts.update({name: text for name, text in facts.items() if text})
    target.gpus = gpus
    # The tests need two devices, which may share a GPU.
    nccl_level = os.environ.get("NCCL_DEBUG", "WARN")
    return with_settings(target, TENON_DEVICE_COUNT=str(max(gpus, 2)), NCCL_DEBUG=nccl_level)
