"""A user's kernel in the portable dialect."""

import numbers
import operator
import struct
from typing import Any

import torch
from torch.types import Device

from torch_tenon._C import compile as _compiler
from torch_tenon._C import custom as _native
from torch_tenon._C import device as _native_device
from torch_tenon._device._utils import _get_device_index

from ._source import Parameter, translate


def _target(index: int) -> dict[str, int]:
    target: dict[str, int] | None = _compiler.portable_target(index)
    if target is None:
        raise NotImplementedError(
            f"The {_native_device.driver_info()['name']} driver has no compiler, so it cannot run "
            "a Kernel. Ask Kernel.is_available(), and use torch's operators where it is false."
        )
    return target


def _word(parameter: Parameter, value: Any, what: str) -> int:
    """The bits of a number, as a signed 64-bit integer."""
    [dtype, *_] = parameter.dtypes
    if not isinstance(value, numbers.Real if dtype.is_floating_point else numbers.Integral):
        raise TypeError(f"{what} is a C {parameter.type}, but got {type(value).__name__}.")
    number: Any = value
    try:
        if dtype.is_floating_point:
            packed = struct.pack("<f" if dtype == torch.float32 else "<d", float(number))
        else:
            packed = int(number).to_bytes(dtype.itemsize, "little", signed=dtype.is_signed)
    except OverflowError:
        raise OverflowError(f"{what} is a C {parameter.type}, which cannot hold {value}.") from None
    return int.from_bytes(packed, "little", signed=True)


class Kernel:
    """Source with one `TENON_KERNEL` function, which is compiled when a device first needs it.

    Its pointers take contiguous tensors. With `strided=True` they take any, and the kernel must
    then be told their strides.
    """

    def __init__(self, source: str, *, strided: bool = False) -> None:
        self._source, self._strided = source, strided
        self._program = translate(source)
        self._native = _compiler.PortableKernel(self.name, self._program.text, [])
        # Of the devices for which it has been compiled.
        self._group_sizes: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self._source, "strided": self._strided}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Kernel.__init__(self, **state)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(each.name for each in self._program.parameters)})>"

    @property
    def name(self) -> str:
        return self._program.name

    @staticmethod
    def is_available(device: Device = None) -> bool:
        """Whether the driver compiles kernels for the device."""
        if _native_device.device_count() == 0:
            return False
        return _compiler.portable_target(_get_device_index(device)) is not None

    @staticmethod
    def group_size(device: Device = None) -> int:
        """The device's `TENON_GROUP_SIZE`."""
        return _target(_get_device_index(device))["group_size"]

    def compile(self, device: Device = None) -> None:
        """Does now what the first call on the device would."""
        index = _get_device_index(device)
        target, parameters = _target(index), self._program.parameters
        if not target["float64"] and any(each.type == "double" for each in parameters):
            raise NotImplementedError(f"{self.name} takes a double, and the device has no float64.")
        size = sum(16 if each.pointer else 8 for each in parameters)
        if size > target["argument_bytes"]:
            raise ValueError(
                f"{self.name} has {size} bytes of parameters, at 16 for a pointer and 8 for a "
                f"number, and the device takes {target['argument_bytes']}."
            )
        if (log := self._native.errors(index)) is not None:
            text = log.decode(errors="replace")
            raise RuntimeError(f"{self.name} did not compile. The driver reports: {text}")
        self._group_sizes[index] = target["group_size"]

    def __call__(self, *args: Any, groups: int | None = None, items: int | None = None) -> None:
        """Queues `groups` groups, or the fewest that have `items` items, on the current stream."""
        launch = self._launch
        if torch.compiler.is_dynamo_compiling():
            launch = torch.compiler.disable(launch)
        launch(args, groups, items)

    def _launch(self, args: tuple[Any, ...], groups: int | None, items: int | None) -> None:
        parameters = self._program.parameters
        if len(args) != len(parameters):
            names = ", ".join(each.name for each in parameters)
            raise TypeError(
                f"{self.name} takes {len(parameters)} arguments ({names}), but got {len(args)}."
            )
        count = self._count(groups, items)
        written: list[torch.Tensor] = []
        read: list[torch.Tensor] = []
        words = []
        for parameter, value in zip(parameters, args, strict=True):
            what = f"{self.name}: `{parameter.name}`"
            if parameter.pointer:
                self._check_tensor(parameter, value, what)
                (read if parameter.const else written).append(value)
            else:
                words.append(_word(parameter, value, what))
        index = written[0].get_device()
        if index not in self._group_sizes:
            self.compile(index)
        if items is not None:
            count = -(-count // self._group_sizes[index])
        self._native(index, count, written, read, words)
        torch.autograd.graph.increment_version(written)

    def _count(self, groups: int | None, items: int | None) -> int:
        given = [each for each in (groups, items) if each is not None]
        if len(given) != 1:
            raise TypeError(f"{self.name} needs either groups= or items=.")
        count = operator.index(given[0])
        if not 0 <= count < 2**63:
            raise ValueError(f"{self.name} cannot run {count} groups or items.")
        return count

    def _check_tensor(self, parameter: Parameter, value: Any, what: str) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{what} takes a tensor, but got {type(value).__name__}.")
        if why := _native.why_no_buffer(value):
            raise ValueError(f"{what} got a tensor that {why}.")
        if value.dtype not in parameter.dtypes:
            dtypes = " or ".join(map(str, parameter.dtypes))
            raise TypeError(f"{what} takes a tensor of {dtypes}, but got {value.dtype}.")
        if not self._strided and not value.is_contiguous():
            raise ValueError(
                f"{what} got a tensor that is not contiguous. Pass one that is, or make the Kernel "
                "with strided=True and pass it the strides."
            )
