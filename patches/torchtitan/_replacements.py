"""Replacements for torchtitan. It finds a plugin's device by itself, but only as a last resort."""

import math
import os
import subprocess
import sys
import types
from typing import Any

import torch
import torch.distributed as dist

from torch_tenon import _device
from torch_tenon._C import device as _native
from torch_tenon._name import DEVICE, OR_AUTOLOAD, PACKAGE

from .._patch import Stock
from .._registry import REGISTRY
from .._substitutes import Overlay, with_globals


def _is_chosen() -> bool:
    return bool(sys.modules["torchtitan.tools.utils"].device_type == DEVICE)


def _device_type(stock: str) -> str:
    return DEVICE if _device.is_available() else stock


def _device_module(stock: types.ModuleType) -> types.ModuleType:
    return _device if _device.is_available() else stock


def _has_capability(stock: Stock, major: int, minor: int) -> bool:
    return not _is_chosen() and stock(major, minor)


def _require_one_choice() -> None:
    """torchtitan's modules copy its choice as they are imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan.") and module is not None:
            kind, functions = (vars(module).get(key) for key in ("device_type", "device_module"))
            if kind not in (None, DEVICE) or functions not in (None, _device):
                raise RuntimeError(
                    f"{name} chose another device before {PACKAGE} was imported. Import "
                    f"{PACKAGE} before torchtitan{OR_AUTOLOAD}."
                )


def _local_device(stock: Stock) -> Any:
    if not _device.is_available():
        raise RuntimeError(f"torchtitan cannot use the {DEVICE} device: {_native.why_no_driver()}")
    _require_one_choice()
    rank = os.environ.get("LOCAL_RANK", "")
    if not rank.isdecimal():
        return stock()
    return torch.device(DEVICE, int(rank) % _device.device_count())


def _initialize(stock: Stock, *args: Any, **kwargs: Any) -> None:
    for patch in REGISTRY.status():
        if patch.name == "torchtitan" and patch.state == "skipped":
            raise RuntimeError(
                f"torch_tenon cannot train with torchtitan {sys.modules['torchtitan'].__version__}"
                f", which its patch 'torchtitan' does not fit: {patch.detail}. Install torchtitan "
                "0.3.0."
            )
    stock(*args, **kwargs)


def _set_timeouts(stock: Stock, *args: Any, **kwargs: Any) -> None:
    def set_timeout(timeout: Any, group: Any = None) -> None:
        chosen: Any = dist.group.WORLD if group is None else group
        if dist.get_backend(chosen) != "fake":
            chosen.set_timeout(timeout)

    if _is_chosen():
        distributed = Overlay(dist, set_timeout=set_timeout)
        stock = with_globals(stock, torch=Overlay(torch, distributed=distributed))
    stock(*args, **kwargs)


def _peak_flops(stock: Stock, device_name: str) -> Any:
    """Stock prefers any H100 that lspci lists to the name, and warns just when it has to guess."""
    if not _is_chosen():
        return stock(device_name)
    guesses: list[str] = []
    no_cards = Overlay(subprocess, run=lambda *_, **__: types.SimpleNamespace(stdout=""))
    logger = Overlay(None, warning=guesses.append)
    peak = with_globals(stock, subprocess=no_cards, logger=logger)(device_name)
    return math.nan if guesses else peak


def _build_profiler(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    def profile(activities: Any, **options: Any) -> Any:
        kinds = torch.profiler.ProfilerActivity
        return torch.profiler.profile(activities=[kinds.CPU, kinds.PrivateUse1], **options)

    if _is_chosen():
        profiler = Overlay(torch.profiler, profile=profile)
        stock = with_globals(stock, torch=Overlay(torch, profiler=profiler))
    return stock(*args, **kwargs)
