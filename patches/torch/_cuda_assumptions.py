"""Replacements for the parts of torch that ask for CUDA before they look at their tensors.

With a CUDA build of torch, that goes wrong on any machine that has a GPU beside the device.
"""

import inspect
from typing import Any

import torch
import torch.distributed as dist

from torch_tenon import _device
from torch_tenon._name import DEVICE
from torch_tenon.distributed._backend import backend_of

from .._patch import Stock
from .._substitutes import Overlay, with_globals


def _write_files(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """With nothing in flight, stock copies each tensor from whichever device it is on."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    if _device.is_available() and torch._utils._get_available_device_type() != DEVICE:
        call.arguments["inflight_threshhold"] = 0
    return stock(*call.args, **call.kwargs)


def _power_sgd_hook(stock: Stock, state: Any, bucket: dist.GradBucket) -> Any:
    if bucket.buffer().device.type != DEVICE:
        return stock(state, bucket)
    if torch.cuda.is_available():
        no_gpu = Overlay(torch.cuda, is_available=lambda: False)
        stock = with_globals(stock, torch=Overlay(torch, cuda=no_gpu))
    future = stock(state, bucket)
    # The freed memory is the current stream's, so that waits before it can reuse any.
    if state.iter >= state.start_powerSGD_iter:
        future.wait()
    return future


def _initialize_ddp(stock: Stock, *args: Any, **kwargs: Any) -> None:
    def indexed(device: Any) -> Any:
        unindexed = isinstance(device, str | torch.device) and str(device) == DEVICE
        return torch.device(DEVICE, _device.current_device()) if unindexed else device

    call = inspect.signature(stock).bind(*args, **kwargs)
    if isinstance(devices := call.arguments.get("device_ids"), list | tuple):
        call.arguments["device_ids"] = [*map(indexed, devices)]
    if "output_device" in call.arguments:
        call.arguments["output_device"] = indexed(call.arguments["output_device"])
    stock(*call.args, **call.kwargs)


def _new_subgroups(
    stock: Stock, group_size: Any = None, group: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if group_size is None and dist.is_initialized() and backend_of(group):
        group_size = _device.device_count()
    return stock(group_size, group, *args, **kwargs)
