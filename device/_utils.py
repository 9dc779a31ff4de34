"""Device arguments. `torch.load` looks for this module and function by name."""

import torch
from torch.types import Device

from torch_tenon._C import device as _native
from torch_tenon._name import DEVICE


def _get_device_index(device: Device, optional: bool = True) -> int:
    """The index of an existing device. None, or a device with no index, means the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != DEVICE:
            raise ValueError(f"Expected a {DEVICE} device, but got {device}")
        device = device.index
    if device is None:
        if not optional:
            raise ValueError(f"Expected a {DEVICE} device with an index, such as '{DEVICE}:0'")
        return int(_native.current_device())
    if not isinstance(device, int):
        raise TypeError(f"Expected a device, its name or its index, but got {device!r}")
    count = _native.device_count()
    if count == 0:
        _native.use_driver()
    if not 0 <= device < count:
        raise RuntimeError(
            f"There is no device {DEVICE}:{device}. The {_native.driver_info()['name']} driver has "
            f"{DEVICE}:0 to {DEVICE}:{count - 1}{_native.describe_choice()}."
        )
    return device
