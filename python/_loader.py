"""Loads the extension and the driver that TENON_DRIVER chooses.

Importing this module loads neither torch nor native code, so the command line can use it whatever
is broken.
"""

import functools
import importlib.metadata
import os
import sys
import warnings
from typing import Any

from torch_tenon._build import TORCH_VERSION
from torch_tenon._drivers import NoSuchDriverError, advice_on_installed, find_driver
from torch_tenon._name import DEVICE, flaw_of

_OPERATORS_GROUP = "torch_tenon.operators"


def started_as_command() -> bool:
    """True while `python -m torch_tenon` is still looking for its `__main__`."""
    arguments = getattr(sys, "argv", [])
    if arguments[:1] != ["-m"]:
        return False
    return sys.orig_argv[-len(arguments)].removeprefix("-m") == "torch_tenon"


def chosen_driver() -> str:
    return os.environ.get("TENON_DRIVER") or "host"


def _mismatch(torch_version: str) -> ImportError:
    return ImportError(
        f"torch_tenon was built for torch {TORCH_VERSION}, but torch {torch_version} is "
        "installed. Install that version of torch, or build torch_tenon again."
    )


def _check_torch_version(torch_version: str) -> None:
    """The extension uses torch's C++ ABI, which holds at best within a minor version."""
    if torch_version.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
        raise _mismatch(torch_version)


def _import_extension(torch_version: str) -> Any:
    try:
        return importlib.import_module("torch_tenon._C")
    except ImportError as error:
        if torch_version != TORCH_VERSION:
            raise _mismatch(torch_version) from None
        raise ImportError(
            f"torch_tenon cannot load its extension ({error}). Build or install torch_tenon again, "
            f"against this very build of torch {torch_version}."
        ) from None


def _load_triton_first() -> None:
    """A runtime's compiler, such as PoCL's, may make its LLVM's symbols global as it starts.

    Triton, which PyPI's torch brings and imports with any optimizer, has another LLVM. Loaded after
    that, it would bind to the runtime's and crash.
    """
    from torch.utils._triton import has_triton_package

    has_triton_package()


def _check_name(torch: Any) -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken not in ("privateuseone", DEVICE):
        raise ImportError(
            f"torch has room for one device plugin, and {taken!r} has taken it. "
            "Use torch_tenon in a process that does not load that one."
        )
    attributes = (DEVICE, f"is_{DEVICE}")
    holders = (torch, torch.Tensor, torch.nn.Module, torch.UntypedStorage)
    in_use = taken != DEVICE and any(hasattr(h, name) for h in holders for name in attributes)
    if flaw := flaw_of(DEVICE) or ("torch already uses that name" if in_use else ""):
        raise ImportError(f"The device cannot be called {DEVICE!r}: {flaw}.")


def _import_vendors_operators(driver: str) -> None:
    """The driver's package may give its operators gradients, whatever the device is called."""
    for entry in importlib.metadata.entry_points(group=_OPERATORS_GROUP, name=driver):
        try:
            entry.load()
        except Exception as error:  # The vendor's code may raise anything.
            warnings.warn(
                f"The {driver} driver's operators may lack their gradients, because {entry.value} "
                f"failed: {error!r}",
                RuntimeWarning,
                stacklevel=4,
            )


@functools.cache
def _register_device() -> tuple[str, str]:
    """Returns the choice of driver, and the name that the driver gives itself."""
    import torch

    _check_torch_version(str(torch.__version__))
    _check_name(torch)
    extension = _import_extension(str(torch.__version__))
    if advice := advice_on_installed():
        warnings.warn(advice, RuntimeWarning, stacklevel=4)

    path, refusal = "", ""
    try:
        path = str(find_driver(chosen_driver()))
    except NoSuchDriverError as error:
        refusal = str(error)
    if extension.device.autograd_has_started():
        refusal = (
            "torch_tenon was imported after a backward pass had run, and autograd counts devices "
            "only once. Import torch_tenon at the start of the program."
        )
        warnings.warn(refusal, RuntimeWarning, stacklevel=4)
    reason = refusal.encode(errors="surrogateescape") or extension.read_settings()
    torch.utils.rename_privateuse1_backend(DEVICE)
    extension.device.register(os.fsencode(path), reason)
    if extension.device.awaits_start():
        _load_triton_first()
    extension.ops.register()
    extension.register_profiler()
    from torch_tenon import _register  # noqa: F401

    return chosen_driver(), extension.device.driver_name()


@functools.cache
def load() -> str:
    """Returns the driver that was chosen.

    One that cannot be used leaves the device unavailable, and its first use says why.
    """
    chosen, name = _register_device()
    # That may import the vendor's package, which calls this again.
    _import_vendors_operators(name)
    return chosen
