"""Importing this package registers the `tenon` device with PyTorch."""

import torch

from torch_tenon import _loader

__version__ = "0.1.0"

_loader.load()

# These need the extension, which may be loaded only after the loader's checks.
from torch_tenon import _device, _ops  # noqa: E402

_device.op_stats = _ops.op_stats  # type: ignore[attr-defined]
_device.reset_op_stats = _ops.reset_op_stats  # type: ignore[attr-defined]
_device.__all__ += ["op_stats", "reset_op_stats"]
torch._register_device_module("tenon", _device)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
