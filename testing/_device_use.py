"""Tells whether a test used the device, and which of its operators ran on the CPU's kernels."""

import dataclasses

from torch_tenon import _device, _ops


@dataclasses.dataclass
class Use:
    used: bool = False
    off_device: set[str] = dataclasses.field(default_factory=set)


_elsewhere = Use()


def _requests() -> int:
    devices = range(_device.device_count()) if _device.is_initialized() else ()
    return sum(_device.memory_stats(index).get("allocation.all.allocated", 0) for index in devices)


def start() -> int:
    """Returns what `finish` needs."""
    _elsewhere.used, _elsewhere.off_device = False, set()
    _ops.reset_op_stats()
    return _requests()


def add(use: Use) -> None:
    """Counts for the running test what this process cannot see, such as the work of a rank."""
    _elsewhere.used |= use.used
    _elsewhere.off_device |= use.off_device


def finish(started: int = 0) -> Use:
    """The use since `start`, or with no argument, since the process began."""
    rows = _ops.op_stats()
    return Use(
        _elsewhere.used or bool(rows) or _requests() != started,
        _elsewhere.off_device | {row.op for row in rows if row.route != "driver"},
    )
