"""What a vendor's package, such as `torch_acme`, calls to offer Tenon under a name of its own.

It is outside `torch_tenon` because importing that registers the device, and torch takes a name only
once.
"""

import importlib.util
import os
import sys
import warnings
from typing import NoReturn

__all__ = ["register"]


def _load(settings: dict[str, str]) -> str:
    """The variables are put back, since they would load Tenon into every child that uses torch."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        return str(importlib.import_module("torch_tenon._loader").load())
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _is_command(package: str) -> bool:
    """`python -m PACKAGE` imports the package, and only then looks for its `__main__`."""
    arguments = getattr(sys, "argv", [])
    return (
        arguments[:1] == ["-m"]
        and sys.orig_argv[-len(arguments)].removeprefix("-m") == package
        and importlib.util.find_spec(f"{package}.__main__") is None
    )


def _run_command(settings: dict[str, str]) -> NoReturn:
    options = sys.orig_argv[: -len(sys.argv)]
    if options[-1] == "-m":
        options.pop()
    command = [sys.executable, *options[1:], "-m", "torch_tenon", *sys.argv[1:]]
    os.execve(sys.executable, command, {**os.environ, **settings})


def register(package: str, *, device: str, driver: str) -> None:
    """Registers a device called `device`, on the installed driver of that name.

    `package` is the caller's `__name__`. TENON_DRIVER still chooses another driver, with a warning.
    Under `python -m PACKAGE`, unless the package has a `__main__`, it runs Tenon's command line for
    that device and does not return.
    """
    wanted = os.environ.get("TENON_DRIVER") or driver
    settings = {"TENON_DEVICE_NAME": device, "TENON_DRIVER": wanted, "_TENON_PACKAGE": package}
    if wanted != driver:
        warnings.warn(
            f"The {device} device does not run on the installed {driver} driver, because "
            f"TENON_DRIVER is set to {wanted!r}.",
            RuntimeWarning,
            stacklevel=3,
        )
    # The doctor has to run when loading fails, and the rest of the package may need the device.
    if _is_command(package):
        _run_command(settings)
    chosen = _load(settings)
    name = sys.modules["torch_tenon._name"].DEVICE
    if name != device or chosen != wanted:
        raise ImportError(
            f"{package} comes too late: Tenon has already registered the device {name!r}, on the "
            f"driver {chosen!r}. Import {package} before torch_tenon, and also before torch if "
            f"TENON_DRIVER is set. Or set TENON_DEVICE_NAME={device} and TENON_DRIVER={wanted}. On "
            f"the command line, write `python -m {package}` in place of `python -m torch_tenon`."
        )
