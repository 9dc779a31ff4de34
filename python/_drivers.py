"""Finds the library that a value of TENON_DRIVER stands for. It needs no torch."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

ENTRY_POINT_GROUP = "torch_tenon.drivers"

_BUNDLED = Path(__file__).parent / "drivers"


class NoSuchDriverError(Exception):
    pass


def _bundled() -> dict[str, Path]:
    return {
        path.stem.removeprefix("libtenon_"): path for path in sorted(_BUNDLED.glob("libtenon_*.so"))
    }


def driver_names() -> list[str]:
    """Tenon's own, and then those of vendors' packages."""
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP).names
    return list(dict.fromkeys([*_bundled(), *sorted(installed)]))


def advice_on_installed() -> str:
    """Who has installed a chip's driver would not expect the CPU to do the work."""
    if os.environ.get("TENON_DRIVER"):
        return ""
    names = [name for name in driver_names() if name not in _bundled()]
    if not names:
        return ""
    ways = [f"set TENON_DRIVER={name}" for name in names]
    packages = [f"torch_{name}" for name in names if name.isidentifier()]
    ways += [f"import {name} first" for name in packages if importlib.util.find_spec(name)]
    return (
        "TENON_DRIVER is not set, so Tenon computes on the CPU, with its host driver. These "
        f"drivers are installed too: {', '.join(names)}. To use one, {', or '.join(ways)}. To stay "
        "on the CPU without this warning, set TENON_DRIVER=host."
    )


def _library_of(entry: importlib.metadata.EntryPoint) -> Path:
    """`package` holds libtenon_NAME.so. `module:attribute` is its path, or returns it."""
    if entry.attr:
        value = entry.load()
        candidates = [Path(value() if callable(value) else value)]
    else:
        spec = importlib.util.find_spec(entry.module)
        if spec is None or not spec.submodule_search_locations:
            raise ModuleNotFoundError(f"there is no package {entry.module}")
        folders = spec.submodule_search_locations
        candidates = [Path(folder, f"libtenon_{entry.name}.so") for folder in folders]
    for path in candidates:
        if path.is_file():
            return path.absolute()
    raise FileNotFoundError(f"there is no file {candidates[0]}")


def _installed(name: str) -> Path | None:
    entries = list(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=name))
    owners = " and ".join(sorted(entry.dist.name for entry in entries if entry.dist))
    if len(entries) > 1:
        raise NoSuchDriverError(
            f"TENON_DRIVER={name!r} is offered by {owners}. Uninstall all but one, or set it to "
            "the path of a driver's .so file."
        )
    try:
        return _library_of(entries[0]) if entries else None
    except Exception as error:  # The vendor's code may raise anything.
        raise NoSuchDriverError(
            f"TENON_DRIVER={name!r} names the driver of {owners}, which cannot be found: {error}. "
            "Install that package again."
        ) from None


def _refusal(choice: str, why: str) -> NoSuchDriverError:
    return NoSuchDriverError(
        f"TENON_DRIVER={choice!r}{why}. Set it to one of {', '.join(driver_names())}, or to the "
        "path of a driver's .so file."
    )


def find_driver(choice: str) -> Path:
    if os.sep in choice or choice.endswith(".so"):
        path = Path(os.path.expanduser(choice)).absolute()
        if not os.path.isfile(path):
            raise _refusal(choice, f", but there is no file {path}")
        return path
    found = _bundled().get(choice) or _installed(choice)
    if found is None and choice == "cuda":
        raise _refusal(
            choice,
            ", but this build has no CUDA driver: there was no CUDA toolkit at build time. Install "
            "the toolkit, 12.8 or newer, set CUDA_HOME to its folder, and build Tenon again",
        )
    if found is None:
        raise _refusal(
            choice,
            " names no driver of this build or of an installed package: it is misspelt, or was "
            "left out",
        )
    return found
