"""The Accelerator that Lightning's registries get.

Each of Lightning's packages has base classes of its own, so the class is made once for each.
"""

import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch

from torch_tenon import _device
from torch_tenon._C import device as _native
from torch_tenon._name import DEVICE

from .._patch import Stock


def _listed(devices: Any) -> list[int]:
    """Reads `devices` as Lightning does for GPUs: a count, -1 for all, or a list of indices."""
    parsed = devices
    if (
        isinstance(devices, str)
        and devices.replace(",", "").replace(" ", "").lstrip("-").isdecimal()
    ):
        indices = [int(each) for each in devices.split(",") if each.strip()]
        parsed = indices if "," in devices else indices[0]
    if type(parsed) is int:
        parsed = range(_device.device_count() if parsed == -1 else parsed)
    is_list = isinstance(parsed, Sequence) and all(type(each) is int for each in parsed)
    if not (is_list and 0 < len(parsed) == len(set(parsed))):
        raise ValueError(
            f"devices={devices!r} chooses no {DEVICE} devices. Give a count, -1 for all, or a list "
            'of different indices, such as [0, 2] or "0,2".'
        )
    return list(parsed)


class Methods:
    """All that differs from CUDAAccelerator, which Lightning's strategies demand as the base."""

    package: str

    def __reduce__(self) -> Any:
        return make, (self.package,), vars(self)

    @staticmethod
    def name() -> str:
        return DEVICE

    @staticmethod
    def is_available() -> bool:
        return _device.is_available()

    @staticmethod
    def auto_device_count() -> int:
        """Devices that share the host's memory get a process each only if the user counted them."""
        asked = {"TENON_DEVICE_COUNT", "TENON_VISIBLE_DEVICES"} & os.environ.keys()
        if not asked and _device.is_available() and _native.host_addressable():
            return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        return _device.device_count()

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        indices, count = _listed(devices), _device.device_count()
        if count == 1 and len(indices) > 1 and torch.distributed.is_torchelastic_launched():
            return [0] * len(indices)  # Each rank sees only its own device.
        if not all(0 <= index < count for index in indices):
            driver = _native.driver_info()["name"]
            raise ValueError(
                f"devices={devices!r} asks for the {DEVICE} devices {indices}, but the {driver} "
                f"driver has {DEVICE}:0 to {DEVICE}:{count - 1}{_native.describe_choice()}."
                " If the driver makes up its devices, TENON_DEVICE_COUNT sets their number."
            )
        return indices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device(DEVICE, index) for index in devices]

    def setup_device(self, device: torch.device) -> None:
        if device.type != DEVICE:
            raise ValueError(
                f"The accelerator is '{DEVICE}', but the strategy's device is {device}. Give the "
                f'strategy a {DEVICE} device, or name its own accelerator, as in accelerator="cpu".'
            )
        _device.set_device(device)

    def setup(self, trainer: Any) -> None:
        """CUDA's sets NVIDIA's variables."""

    def get_device_stats(self, device: torch.types.Device) -> dict[str, Any]:
        return _device.memory.memory_stats(device)

    def teardown(self) -> None:
        _device.memory.empty_cache()


@functools.cache
def _class_for(package: str) -> type:
    base = importlib.import_module(f"{package}.accelerators").CUDAAccelerator
    return type("TenonAccelerator", (Methods, base), {"package": package, "__module__": __name__})


def make(package: str) -> Any:
    return _class_for(package)()


def _register(package: str, registry: Any) -> Any:
    registry.register(DEVICE, _class_for(package), "Tenon's device", override=True)
    return registry


def _give_way(stock: Stock, self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """A program may bring an accelerator of its own for the device."""
    if name in self and Methods in getattr(self[name]["accelerator"], "__mro__", ()):
        del self[name]
    return stock(self, name, *args, **kwargs)


def _count_processes(stock: Stock, accelerator: str | None, devices: str) -> Any:
    """For `fabric run`. The ranks check the indices: the host driver makes a device for each."""
    automatic = accelerator in (None, "auto") and _device.is_available()
    if accelerator != DEVICE and not automatic:
        return stock(accelerator, devices)
    require_device()
    return Methods.auto_device_count() if devices == "auto" else len(_listed(devices))


def _offer_choice(command: Any) -> Any:
    """`fabric run` has made its list of accelerators by the time that it can be patched."""
    for option in command.params:
        if option.name == "accelerator":
            option.type.choices = (*option.type.choices, DEVICE)
    return command


def require_device() -> None:
    """Says why there is none. A use of the device would keep a notebook from forking its ranks."""
    if not _device.is_available():
        _device.init()
