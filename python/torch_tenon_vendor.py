"""What a vendor's package, such as `torch_acme`, calls to offer Tenon under a name of its own.

It is outside `torch_tenon` because importing that registers the device, and torch takes a name only
once.
"""

import importlib
import os
import sys
import warnings
from typing import NoReturn

__all__ = ["main", "register"]

# For `main`: the variables that stand for the vendor's package on Tenon's command line.
_settings: dict[str, str] = {}


def _load() -> str:
    """The variables are put back, since they would load Tenon into every child that uses torch."""
    before = {name: os.environ.get(name) for name in _settings}
    os.environ.update(_settings)
    try:
        return str(importlib.import_module("torch_tenon._loader").load())
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def register(package: str, *, device: str, driver: str) -> None:
    """Registers a device called `device`, on the installed driver of that name.

    `package` is the caller's `__name__`. TENON_DRIVER still chooses another driver, with a warning.
    """
    _settings.update(
        TENON_DEVICE_NAME=device, TENON_DRIVER=os.environ.get("TENON_DRIVER") or driver
    )
    # `python -m PACKAGE` imports the package first, and its doctor has to run when loading fails.
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == package:
        return
    chosen = _load()
    name = sys.modules["torch_tenon._name"].DEVICE
    if name != device or chosen != _settings["TENON_DRIVER"]:
        raise ImportError(
            f"{package} comes too late: Tenon has already registered the device {name!r}, on the "
            f"driver {chosen!r}. Import {package} before torch_tenon, and also before torch if "
            f"TENON_DRIVER is set. On the command line, write `python -m {package}` in place of "
            "`python -m torch_tenon`."
        )
    if chosen != driver:
        warnings.warn(
            f"The {device} device does not run on the installed {driver} driver, because "
            f"TENON_DRIVER is set to {chosen!r}.",
            RuntimeWarning,
            stacklevel=3,
        )


def main() -> NoReturn:
    """Runs Tenon's command line for the device that `register` was given."""
    options = sys.orig_argv[: -len(sys.argv)]
    if options[-1] == "-m":
        options.pop()
    command = [sys.executable, *options[1:], "-m", "torch_tenon", *sys.argv[1:]]
    os.execve(sys.executable, command, {**os.environ, **_settings})
