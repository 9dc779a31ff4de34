"""The driver's handles of tensors and streams, as integers that ctypes takes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.types import Device

from torch_tenon._C import custom as _native
from torch_tenon._device._utils import _get_device_index


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Where a tensor's first element is: the driver's `TenonBuffer`."""

    memory: int | None
    """The `TenonMemory*`, which other tensors share. None if the tensor has no elements."""
    offset: int
    """In bytes."""
    device: int
    """The driver's number for it, which TENON_VISIBLE_DEVICES does not change."""
    address: int | None
    """With the offset added. None if the driver gives no addresses, or there are no elements."""


@dataclasses.dataclass(frozen=True)
class Queue:
    """Where external work goes."""

    context: int
    """The `TenonContext*`."""
    device: int
    """The driver's number for it."""
    stream: int
    """The `TenonStream*`."""
    native_stream: int
    """The runtime's own handle, such as a `cl_command_queue`. It is 0 if the driver gives none."""


def buffer_of(tensor: torch.Tensor, *, write: bool = False) -> Buffer:
    """`write=True` counts as an in-place change of the tensor."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"buffer_of takes a tensor, but got {type(tensor).__name__}.")
    memory, offset, device, address = _native.buffer_of(tensor, write)
    return Buffer(memory or None, offset, device, address or None)


@contextlib.contextmanager
def external_work(name: str, device: Device = None) -> Iterator[Queue]:
    """Surrounds calls that queue work on the device's current stream.

    After the block, Tenon's waits and events cover that work. The profiler shows it as `name`.
    """
    scope = _native.Scope()
    try:
        yield Queue(*scope.begin(name, _get_device_index(device)))
    finally:
        scope.end()


def include_paths() -> list[str]:
    """The folders that a C++ extension needs, beside torch's, for `<tenon/handles.h>`."""
    package = Path(__file__).parents[1]
    return [str(package / "include"), str(package / "sdk/include")]
