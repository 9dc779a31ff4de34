"""The build backend (PEP 517). Run as a script, it builds a wheel in the folder that it is given.

The extension fits one minor version of torch, so it is built against the torch that it will be
installed beside. Only if there is none does the build bring one in.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import tenon_archives
import tenon_torch

Settings = dict[str, str] | None

_OLDEST = tenon_archives.PYPROJECT["tool"]["tenon"]["oldest-torch"]
_NEWEST = tenon_archives.PYPROJECT["tool"]["tenon"]["newest-torch"]


def _target(settings: Settings) -> tenon_torch.Interpreter:
    chosen = (settings or {}).get("python")
    found = tenon_torch.target(chosen)
    if chosen and not found.torch:
        sys.exit(f"torch-tenon: {chosen} has no torch to build against. Install torch there first.")
    return found


def _builder(settings: Settings) -> tuple[tenon_torch.Interpreter, str]:
    """The interpreter to build against, and the requirement that the wheel then has."""
    found = _target(settings)
    if not found.torch:
        found = tenon_torch.ask(sys.executable, dict(os.environ))
    if not found.torch:
        sys.exit(f"torch-tenon: {found.executable} has no torch to build against. Install it.")
    minor = tenon_torch.minor(found.torch)
    if minor < tenon_torch.minor(_OLDEST):
        sys.exit(
            f"torch-tenon needs torch {_OLDEST} or newer, but {found.executable} has "
            f"{found.torch}. Upgrade torch, and install torch-tenon again."
        )
    if not found.has_headers:
        sys.exit(
            f"torch-tenon: {found.executable} has no Python.h. Install Python's headers, which "
            "Debian and Ubuntu call python3-dev."
        )
    return found, f"torch=={minor[0]}.{minor[1]}.*"


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    major, minor = tenon_torch.minor(_NEWEST)
    return [] if _target(config_settings).torch else [f"torch>={_OLDEST},<{major}.{minor + 1}"]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    _, requirement = _builder(config_settings)
    return tenon_archives.write_dist_info(Path(metadata_directory), requirement).name


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    python, requirement = _builder(config_settings)
    assert python.torch is not None
    print(f"Building against torch {python.torch} of {python.executable}", file=sys.stderr)
    if tenon_torch.minor(python.torch) > tenon_torch.minor(_NEWEST):
        print(f"Tenon has been checked only up to torch {_NEWEST}.", file=sys.stderr)
    flags = shlex.split((config_settings or {}).get("bazel-flags", ""))
    with tempfile.TemporaryDirectory() as staged:
        stage = ["bash", str(Path(__file__).with_name("stage.sh")), python.executable, staged]
        if subprocess.run([*stage, *flags], env=python.environment).returncode != 0:
            sys.exit(f"torch-tenon: the build against torch {python.torch} failed.")
        folder = Path(wheel_directory)
        return tenon_archives.write_wheel(Path(staged), folder, requirement, python.tag)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    return tenon_archives.write_sdist(Path(sdist_directory))


if __name__ == "__main__":
    print(Path(sys.argv[1], build_wheel(sys.argv[1])))
