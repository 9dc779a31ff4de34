"""Replacements for the connectors of Trainer and Fabric, and for what those put together."""

import contextlib
import inspect
import os
import sys
import types
import warnings
from typing import Any

import torch

from torch_tenon import _device
from torch_tenon._C import device as _native
from torch_tenon._name import DEVICE

from .._installation import lookup
from .._patch import Stock
from .._registry import REGISTRY
from .._substitutes import Overlay, with_globals
from . import _accelerator

# What needs NVIDIA's libraries or nn.DataParallel, by the name of its class or of a base.
_UNSUPPORTED = {
    "BitsandbytesPrecision": "bitsandbytes has no kernels for it",
    "TransformerEnginePrecision": "Transformer Engine has no kernels for it",
    "DataParallelStrategy": 'it has no nn.DataParallel. Use strategy="ddp"',
}


def _on_tenon(holder: Any) -> bool:
    return isinstance(holder.accelerator, _accelerator.Methods)


def _require_patches(
    needed: tuple[str, ...], stock: Stock, self: Any, *args: Any, **kwargs: Any
) -> None:
    asked = kwargs.get("accelerator", "auto")
    if asked == "auto":
        asked = os.environ.get("LT_ACCELERATOR", asked)
    if asked in ("auto", DEVICE) or isinstance(asked, _accelerator.Methods):
        for patch in REGISTRY.status():
            if patch.name in needed and patch.state == "skipped" and _device.is_available():
                package = patch.targets[0].partition(".")[0]
                raise RuntimeError(
                    f"torch_tenon cannot train with {package} {sys.modules[package].__version__}, "
                    f"which its patch {patch.name!r} does not fit: {patch.detail}. Install "
                    f'{package} 2.6, or train on the CPU with accelerator="cpu".'
                )
    stock(self, *args, **kwargs)


def _choose_automatically(stock: Any) -> Any:
    def choose() -> Any:
        if _device.is_available():
            return DEVICE
        message = f"Lightning will not use the {DEVICE} device: {_native.why_no_driver()}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return stock()

    return staticmethod(choose)


def _make_accelerator(registry: str, stock: Stock, self: Any) -> None:
    """The connector takes an instance for a GPU, but would put a model for the name on the CPU."""
    if self._accelerator_flag == DEVICE:
        _accelerator.require_device()
        self._accelerator_flag = lookup(registry)[2].get(DEVICE)
    stock(self)


def _check_backend(strategy: Any) -> None:
    backend = getattr(strategy, "_process_group_backend", None)
    if backend in ("gloo", "nccl"):
        raise ValueError(
            f"process_group_backend={backend!r} cannot take tensors on the {DEVICE} device. Leave "
            f'it out, or pass "{DEVICE}".'
        )


def _allow_fsdp(stock: Stock, self: Any) -> None:
    """Fabric's check, unlike the Trainer's, goes by the accelerator's name."""
    flag = self._accelerator_flag
    self._accelerator_flag = "cuda" if _on_tenon(self) else flag
    try:
        stock(self)
    finally:
        self._accelerator_flag = flag


def _make_precision(stock: Stock, self: Any) -> Any:
    if not _on_tenon(self):
        return stock(self)
    _check_backend(self.strategy)
    names = inspect.unwrap(stock).__globals__
    mixed = names["MixedPrecision"]
    plugin = with_globals(stock, MixedPrecision=lambda precision, device: mixed(precision, DEVICE))(
        self
    )
    for kind in (*type(plugin).__mro__, *type(self.strategy).__mro__):
        if reason := _UNSUPPORTED.get(kind.__name__):
            raise ValueError(f"{kind.__name__} cannot be used on the {DEVICE} device: {reason}.")
    if isinstance(plugin, mixed) and plugin.device != DEVICE:
        raise ValueError(
            f"MixedPrecision(device={plugin.device!r}) would have no effect on the {DEVICE} "
            f'device. Pass device="{DEVICE}".'
        )
    if isinstance(plugin, names["FSDPPrecision"]):
        plugin._on_tenon = True  # It has no other way to know its device.
    return plugin


def _fsdp_autocast(stock: Stock, self: Any) -> Any:
    if "mixed" not in self.precision or not getattr(self, "_on_tenon", False):
        return stock(self)
    return torch.autocast(DEVICE, torch.bfloat16 if "bf16" in self.precision else torch.float16)


def _make_mesh(attribute: str, stock: Stock, self: Any) -> None:
    options = getattr(self, attribute)
    is_shape = _on_tenon(self) and isinstance(options.get("device_mesh"), tuple)
    shape = options.pop("device_mesh") if is_shape else ()
    stock(self)
    if is_shape:
        options["device_mesh"] = torch.distributed.init_device_mesh(DEVICE, shape)


def _wrap_in_ddp(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """On the current stream. Stock's own is for CUDA's graphs, and nothing waits for it."""
    if _on_tenon(self):
        no_stream = types.SimpleNamespace(Stream=object, stream=contextlib.nullcontext)
        stock = with_globals(stock, torch=Overlay(torch, cuda=no_stream))
    return stock(self, *args, **kwargs)


def _register_ddp_hooks(stock: Stock, self: Any) -> None:
    """Stock drops the user's communication hook on any device but CUDA."""
    stock(
        Overlay(self, root_device=types.SimpleNamespace(type="cuda")) if _on_tenon(self) else self
    )


def _collect_rng_states(stock: Stock, include_cuda: bool = True) -> Any:
    states = stock(include_cuda)
    if include_cuda:
        states["torch.tenon"] = _device.random.get_rng_state_all()
    return states


def _set_rng_states(stock: Stock, rng_state_dict: dict[str, Any]) -> None:
    stock(rng_state_dict)
    _device.random.set_rng_state_all(rng_state_dict.get("torch.tenon", ()))
