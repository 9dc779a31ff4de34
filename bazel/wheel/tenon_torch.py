"""Finds the torch that a wheel is to be built against."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

# It does not import torch, which takes seconds, since pip asks three times.
_PROBE = """
import importlib.metadata, json, os, sys, sysconfig
torch = next(iter(importlib.metadata.distributions(name="torch")), None)
python = "cp%d%d" % sys.version_info[:2]
platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
print(json.dumps({
    "torch": torch and torch.version,
    "executable": sys.executable,
    "tag": "-".join([python, python + sys.abiflags, platform]),
    "has_headers": os.path.isfile(os.path.join(sysconfig.get_path("include"), "Python.h")),
}))
"""
_PIP_ISOLATION = "pip-build-env-"


@dataclasses.dataclass(frozen=True)
class Interpreter:
    environment: dict[str, str]
    executable: str
    torch: str | None
    tag: str
    has_headers: bool


def minor(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def ask(executable: str, environment: dict[str, str]) -> Interpreter:
    try:
        command = [executable, "-c", _PROBE]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    except OSError as error:
        sys.exit(f"torch-tenon: cannot run {executable}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"torch-tenon: cannot ask {executable} for its torch:\n{done.stderr}")
    return Interpreter(environment, **json.loads(done.stdout.splitlines()[-1]))


def target(chosen: str | None) -> Interpreter:
    """The interpreter that pip is installing for, seen past the build's isolation."""
    executable, environment = sys.executable, dict(os.environ)
    # By default pip runs that very interpreter, and hides its packages with these variables.
    if _PIP_ISOLATION in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    # Or it makes a virtual environment, which records the interpreter that made it.
    record = Path(sys.prefix, "pyvenv.cfg")
    if _PIP_ISOLATION in sys.prefix and record.is_file():
        maker = re.search(r"^command = (.+?) -m venv", record.read_text(), re.MULTILINE)
        executable = maker[1] if maker else executable
    return ask(chosen or executable, environment)
