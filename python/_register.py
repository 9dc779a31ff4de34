"""Joins the package's parts to torch. Only the loader imports it, once the extension is in."""

import os
import sys

import torch

from torch_tenon import _C, _device, _loader, _ops, amp, distributed, patches  # noqa: F401

_ADDED = {"amp": amp, "op_stats": _ops.op_stats, "reset_op_stats": _ops.reset_op_stats}
vars(_device).update(_ADDED)
_device.__all__ += _ADDED

torch._register_device_module("tenon", _device)
# For `from torch.tenon.amp import autocast`.
sys.modules.update({f"torch.tenon.{n}": getattr(_device, n) for n in ("amp", "memory", "random")})
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

# Borrowed kernels run on the thread that calls them. Handing backward to autograd's device thread
# would gain nothing, and would start a second team of OpenMP threads beside this thread's.
if _device.is_available() and _device.get_device_properties().host_addressable:
    torch.autograd.set_multithreading_enabled(False)
    _C.ops.wrap_cpu_allocator()
if _device.is_available():
    _C.device.watch_sigint(True)

patches.apply()
if os.environ.get(_loader.RUNS_CUDA_SCRIPT):
    patches.apply("cuda_scripts")
