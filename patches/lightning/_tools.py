"""Replacements for the parts of Lightning that training can do without."""

import inspect
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from torch_tenon import _device
from torch_tenon._name import DEVICE

from .._patch import Stock
from . import _accelerator


def _device_of_module(stock: Stock, self: Any) -> Any:
    """With an index, so that it equals the device of the module's tensors."""
    device = stock(self)
    return (
        torch.device(DEVICE, _device.current_device()) if device == torch.device(DEVICE) else device
    )


def _move_module(stock: Stock, self: Any, device: torch.types.Device = None) -> Any:
    """Through `to`, which updates the module's `device`."""
    return self.to(torch.device(DEVICE, _device._utils._get_device_index(device)))


def _map_location(stock: Stock, storage: Any, location: str) -> Any:
    absent = location.startswith(DEVICE) and not _device.is_available()
    return storage.cpu() if absent else stock(storage, location)


def _is_out_of_memory(stock: Stock, exception: BaseException) -> Any:
    return isinstance(exception, torch.OutOfMemoryError) or stock(exception)


def _measure_throughput(stock: Stock, self: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(trainer.accelerator, _accelerator.Methods):
        _device.synchronize()
    stock(self, trainer, *args, **kwargs)


def _profiled_activities(stock: Stock, self: Any) -> Any:
    activities = stock(self)
    if not _device.is_available():
        return activities
    # A CUDA script's Lightning believes that there is a GPU.
    supported = torch.profiler.supported_activities()
    return [*(each for each in activities if each in supported), ProfilerActivity.PrivateUse1]


def _log_devices(stock: Stock, trainer: Any) -> None:
    if not isinstance(trainer.accelerator, _accelerator.Methods):
        stock(trainer)
        return
    name = _device.get_device_name(trainer.device_ids[0])
    inspect.unwrap(stock).__globals__["rank_zero_info"](f"Tenon device used: {name}")
