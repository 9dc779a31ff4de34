"""Opens checkpoints that were saved while the device had another name.

A file does not say that its device was Tenon's, so any type of device that torch does not know is
taken for it. Each replacement acts only where torch would fail. Other strings are the user's data.
"""

import contextvars
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import _weights_only_unpickler

from torch_tenon._name import DEVICE

from .._patch import Patch, Stock, Target
from .._substitutes import Overlay

_UNKNOWN_TYPE = "device type at start of device string"
_renaming = contextvars.ContextVar("renaming", default=False)


def _renamed(name: Any) -> Any:
    if isinstance(name, str) and (found := re.fullmatch(r"([a-z_]+)(:\d+)?", name)):
        try:
            torch.device(found[1])
        except RuntimeError:
            return DEVICE + (found[2] or "")
    return name


def _device(kind: Any, *index: Any) -> torch.device:
    return torch.device(_renamed(kind), *index)


def _restore_location(stock: Stock, map_location: Any) -> Any:
    restore = stock(map_location)

    def restore_renamed(storage: Any, location: str) -> Any:
        # The name as it was saved is first: `map_location` or another plugin may know it.
        try:
            return restore(storage, location)
        except RuntimeError as error:
            # Any other error is about where `map_location` sent it, and a retry would ignore that.
            refusals = f"tagged with {location})", f"{_UNKNOWN_TYPE}: {location.partition(':')[0]}"
            if _renamed(location) == location or not any(each in str(error) for each in refusals):
                raise
        return restore(storage, _renamed(location))

    return restore_renamed


def _place_without_storage(stock: Stock, device: Any) -> Any:
    """For a fake tensor, whose storage is not restored."""
    mapped = stock(device)
    return stock(_renamed(device)) if mapped is device else mapped


def _with_renaming(pickle_module: Any) -> Any:
    class Unpickler(pickle_module.Unpickler):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return _device if found is torch.device else found

    # That one has no find_class, and asks `_allowed_globals`.
    is_strict = pickle_module is _weights_only_unpickler
    return pickle_module if is_strict else Overlay(pickle_module, Unpickler=Unpickler)


@functools.cache
def _allowed_with_renaming(stock: Stock) -> dict[str, Any]:
    return {**stock(), "torch.device": _device}


def _allowed_globals(stock: Stock) -> Any:
    return _allowed_with_renaming(stock) if _renaming.get() else stock()


def _read(read: Stock, pickle_module: Any, rewind: Callable[[], Any], *args: Any) -> Any:
    """A pickled `torch.device` takes a second reading, so that other files get the true class."""
    try:
        return read(pickle_module, *args)
    except RuntimeError as error:
        if _UNKNOWN_TYPE not in str(error):
            raise
    rewind()
    token = _renaming.set(True)
    try:
        return read(_with_renaming(pickle_module), *args)
    finally:
        _renaming.reset(token)


def _load(
    stock: Stock, zip_file: Any, map_location: Any, pickle_module: Any, *args: Any, **kwargs: Any
) -> Any:
    read = functools.partial(stock, zip_file, map_location, **kwargs)
    return _read(read, pickle_module, lambda: None, *args)


def _legacy_load(stock: Stock, f: Any, map_location: Any, pickle_module: Any, **kwargs: Any) -> Any:
    # torch's own message explains a file that cannot seek.
    torch.serialization._check_seekable(f)
    read = functools.partial(stock, f, map_location, **kwargs)
    return _read(read, pickle_module, functools.partial(f.seek, f.tell()))


def _set_state(key: str, stock: Stock, self: Any, state: dict[str, Any]) -> None:
    stock(self, {name: _renamed(value) if name == key else value for name, value in state.items()})


ROWS = (
    Patch(
        "checkpoint_names",
        "`torch.load` refuses a file that was saved while the device had another name, such as a "
        "vendor's. With the patch, a type of device that torch does not know stands for this one.",
        (
            Target(
                (
                    "torch.serialization:_get_restore_location",
                    "torch.package.package_importer:_get_restore_location",
                ),
                "map_location",
                _restore_location,
            ),
            Target(("torch._utils:_get_restore_location",), "device", _place_without_storage),
            Target(
                ("torch.serialization:_load",), "zip_file, map_location, pickle_module, ...", _load
            ),
            Target(
                ("torch.serialization:_legacy_load",),
                "f, map_location, pickle_module, ...",
                _legacy_load,
            ),
            Target(
                ("torch._weights_only_unpickler:_get_allowed_globals",), "...", _allowed_globals
            ),
            Target(
                ("torch.amp.grad_scaler:GradScaler.__setstate__",),
                "self, state",
                functools.partial(_set_state, "_device"),
            ),
            Target(
                ("torch.distributed.device_mesh:DeviceMesh.__setstate__",),
                "self, state",
                functools.partial(_set_state, "_device_type"),
            ),
            Target(
                ("torch.nn.parallel.distributed:DistributedDataParallel.__setstate__",),
                "self, state",
                functools.partial(_set_state, "device_type"),
            ),
        ),
    ),
)
