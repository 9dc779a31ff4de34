"""Loads the extension and the driver that TENON_DRIVER chooses."""

import os
import warnings
from pathlib import Path

import torch

from torch_tenon._build import TORCH_VERSION

_BUNDLED = Path(__file__).parent / "drivers"


class NoSuchDriverError(Exception):
    pass


def bundled_drivers() -> dict[str, Path]:
    return {
        path.stem.removeprefix("libtenon_"): path for path in sorted(_BUNDLED.glob("libtenon_*.so"))
    }


def find_driver(choice: str) -> Path:
    if os.sep in choice or choice.endswith(".so"):
        path = Path(choice).expanduser().absolute()
        if not path.is_file():
            raise NoSuchDriverError(f"TENON_DRIVER={choice!r}, but there is no file {path}.")
        return path
    drivers = bundled_drivers()
    if choice not in drivers:
        raise NoSuchDriverError(
            f"TENON_DRIVER={choice!r} names no driver of this build. Set it to one of "
            f"{', '.join(drivers)}, or to the path of a driver's .so file."
        )
    return drivers[choice]


def _check_torch_version() -> None:
    """The extension uses torch's C++ ABI, which holds only within a minor version."""
    if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
        raise ImportError(
            f"torch_tenon was built for torch {TORCH_VERSION}, but torch {torch.__version__} is "
            "installed. Install that version of torch, or build torch_tenon again."
        )


def load() -> None:
    """A driver that cannot be used leaves the device unavailable, and its first use says why."""
    _check_torch_version()
    taken = torch._C._get_privateuse1_backend_name()
    if taken not in ("privateuseone", "tenon"):
        raise ImportError(
            f"torch has room for one device plugin, and {taken!r} has taken it. "
            "Use torch_tenon in a process that does not load that one."
        )
    from torch_tenon import _C

    path, refusal = "", ""
    try:
        path = str(find_driver(os.environ.get("TENON_DRIVER") or "host"))
    except NoSuchDriverError as error:
        refusal = str(error)
    if _C.device.autograd_has_started():
        refusal = (
            "torch_tenon was imported after a backward pass had run, and autograd counts devices "
            "only once. Import torch_tenon at the start of the program."
        )
        warnings.warn(refusal, RuntimeWarning, stacklevel=3)
    refusal = refusal or _C.ops.read_settings()
    torch.utils.rename_privateuse1_backend("tenon")
    _C.device.register(path, refusal)
    _C.ops.register()
