"""Puts the device in CUDA's place, in this process and in those that it spawns."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from torch_tenon import _loader
from torch_tenon._name import DEVICE
from torch_tenon.patches._cuda_scripts import _start
from torch_tenon.patches._import_hook import ImportHook

from . import _distributed, _helpers
from ._change import HELPERS, Change


class _TurnsOnWhenUnpickled:
    def __reduce__(self) -> Any:
        return turn_on, ()


def _preparing_children(stock: Callable[[str], dict[str, Any]]) -> Any:
    return lambda name: {**stock(name), __name__: _TurnsOnWhenUnpickled()}


TABLE = (
    *_helpers.CHANGES,
    *_distributed.CHANGES,
    Change(
        "multiprocessing.spawn:get_preparation_data",
        _preparing_children,
        "A spawned process must have these changes before it imports the test's file.",
    ),
)


def _change(module: str) -> None:
    for row in TABLE:
        if row.module == module:
            row.apply(sys.modules[module])


@functools.cache
def turn_on() -> None:
    """Raises a RuntimeError rather than let the tests choose the CPU."""
    if f"{HELPERS}.common_utils" in sys.modules:
        raise RuntimeError(
            f"{HELPERS} was imported before the plugin started, and has chosen its devices. "
            "Import it in the tests, and not in a conftest.py or another plugin."
        )
    _start.turn_on()
    os.environ.update(
        {
            # A vendor's package chooses these two without leaving them set.
            "TENON_DRIVER": _loader.load(),
            "TENON_DEVICE_NAME": DEVICE,
            _start.INHERITED: "1",
            "PYTORCH_TESTING_DEVICE_ONLY_FOR": "cuda",
        }
    )
    # For the workers. Some tests count warnings, and the summary tells what was staged.
    os.environ.setdefault("TENON_STAGING", "quiet")
    hook = ImportHook(_change)
    hook.modules.update(row.module for row in TABLE)
    hook.install()
    for module in hook.modules & set(sys.modules):
        _change(module)
