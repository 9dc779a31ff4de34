"""Makes DeepSpeed choose the device and its operators, and stops a job for which it could not."""

import functools
import os
import sys
from typing import Any

from torch_tenon import _device
from torch_tenon._name import DEVICE, OR_AUTOLOAD, PACKAGE

from .._patch import Stock
from .._registry import REGISTRY

# The values of DS_ACCELERATOR that mean the device. For CUDA scripts "cuda" joins them.
NAMES = {DEVICE}
_chosen = False


def _is_wanted() -> bool:
    return os.environ.get("DS_ACCELERATOR", DEVICE) in NAMES


def _get_accelerator(stock: Stock) -> Any:
    """DeepSpeed first calls this while it is being imported, and keeps much of what it hears."""
    global _chosen
    holder = sys.modules["deepspeed.accelerator.real_accelerator"]
    if holder.ds_accelerator is None and _is_wanted():
        from ._accelerator import TenonAccelerator

        try:
            accelerator = TenonAccelerator()
        except TypeError as error:
            raise RuntimeError(_misfit(str(error))) from None
        holder.set_accelerator(accelerator)
        _chosen = True
    return stock()


def _is_supported(stock: Stock) -> bool:
    from deepspeed.accelerator import get_accelerator

    return bool(stock() or get_accelerator().device_name() == DEVICE)


def _load(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.accelerator import get_accelerator

    build = functools.partial(stock, self, *args, **kwargs)
    # Another package's builder may well be written for this device.
    is_deepspeeds = type(self).__module__.startswith("deepspeed.")
    if not is_deepspeeds:
        return build()
    if get_accelerator().device_name() != DEVICE:
        # Another device's fused optimizers would follow the addresses of the device's tensors.
        if type(self).__name__.startswith("Fused") and _is_wanted() and not _chosen:
            raise RuntimeError(_why_not_chosen())
        return build()
    from ._builders import load_for

    return load_for(type(self).__name__, build)


def _misfit(detail: str) -> str:
    return (
        f"torch_tenon does not fit this version of DeepSpeed: {detail}. Install deepspeed 0.20.4, "
        "or train on the CPU with DS_ACCELERATOR=cpu."
    )


def _why_not_chosen() -> str:
    patch = next(patch for patch in REGISTRY.status() if patch.name == "deepspeed")
    if patch.state == "skipped":
        return _misfit(patch.detail)
    if patch.state == "applied":
        cause = f"it was imported before {PACKAGE}. Import {PACKAGE} first{OR_AUTOLOAD}"
    else:
        cause = f"torch_tenon's patch 'deepspeed' is {patch.state}. Keep that patch on"
    return (
        f"DeepSpeed has not chosen the {DEVICE} device, because {cause}. To use another device, "
        "name it, as in DS_ACCELERATOR=cpu."
    )


def _require_device(stock: Stock, *args: Any, **kwargs: Any) -> None:
    from deepspeed.accelerator import get_accelerator

    if get_accelerator().device_name() == DEVICE:
        # With no usable driver, this says why.
        _device.init()
    elif _is_wanted() and not _chosen:
        raise RuntimeError(_why_not_chosen())
    stock(*args, **kwargs)
