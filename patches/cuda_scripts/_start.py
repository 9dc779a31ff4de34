"""Turns the group on, in this process and in those that it starts."""

import importlib
from typing import Any

from torch_tenon import _device
from torch_tenon._name import PACKAGE

from .._patch import Stock
from .._registry import REGISTRY

GROUP = "cuda_scripts"
# `python -m torch_tenon run` sets this variable for the programs that its script starts.
INHERITED = "_TENON_RUNS_CUDA_SCRIPT"


def turn_on() -> None:
    """Raises rather than let a script fall back to the CPU, or to float32."""
    # Only for its reason: a use of the device would settle the visible ones, and forbid a fork.
    if not _device.is_available():
        _device.init()
    REGISTRY.apply(GROUP)
    for patch in REGISTRY.status():
        if patch.name.startswith("cuda_") and patch.state == "skipped":
            raise RuntimeError(
                f"the patch {patch.name!r} does not fit ({patch.detail}). To run without it, add "
                "it to TENON_DISABLE_PATCHES."
            )


class _CallsWhenUnpickled:
    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def _prepare_child(stock: Stock, name: str) -> Any:
    """A spawned process unpickles this before it imports the script."""
    # Finding `turn_on` loads Tenon, which a vendor's package has to do first.
    calls = _CallsWhenUnpickled(importlib.import_module, PACKAGE), _CallsWhenUnpickled(turn_on)
    return {**stock(name), "torch_tenon": calls}
