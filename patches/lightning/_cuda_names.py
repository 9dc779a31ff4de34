"""Replacements that map the names of CUDA that a CUDA script gives to Lightning."""

import sys
from typing import Any

import torch

from torch_tenon import _device
from torch_tenon._name import DEVICE

from .._patch import Stock
from . import _accelerator, _tools


def _mapped(device: Any) -> Any:
    return device.replace("cuda", DEVICE) if isinstance(device, str) else device


def _check_flags(
    package: str, stock: Stock, self: Any, strategy: Any, accelerator: Any, *args: Any, **flags: Any
) -> None:
    cuda = sys.modules[f"{package}.accelerators"].CUDAAccelerator
    if accelerator in ("cuda", "gpu") or type(accelerator) is cuda:
        accelerator = DEVICE
    if type(getattr(strategy, "_accelerator", None)) is cuda:
        strategy._accelerator = _accelerator.make(package)
    # Gloo takes CUDA's tensors too, but not Tenon's.
    backend = getattr(strategy, "_process_group_backend", None) or ""
    if "nccl" in backend or (backend == "gloo" and accelerator in (DEVICE, "auto")):
        strategy._process_group_backend = DEVICE
    stock(self, strategy, accelerator, *args, **flags)


def _mixed_precision(
    stock: Stock, self: Any, precision: str, device: str, scaler: Any = None
) -> None:
    stock(self, precision, _mapped(device), scaler)


def _count_devices(stock: Stock) -> int:
    return _device.device_count()


def _move_module(stock: Stock, self: Any, device: Any = None) -> Any:
    return _tools._move_module(stock, self, _mapped(device))


def _on_gpu(stock: Stock, self: Any) -> bool:
    return bool(self.device == torch.device(DEVICE, self.device.index or 0))
