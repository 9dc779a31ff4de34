"""What a device's compiler can do, and how the dialect spells each dtype for it."""

import ctypes
import dataclasses
import functools
import math

import torch
from torch._inductor.scheduler import BaseSchedulerNode

from torch_tenon._C import compile as _native
from torch_tenon._C import device as _devices


class UnsupportedError(Exception):
    """The dialect cannot express a kernel, so its operators must stay operators."""

    def __init__(self, reason: str, operation: str | None = None) -> None:
        super().__init__(reason)
        self.operation = operation


_NUMBERS = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.uint16: "u16",
    torch.int16: "short",
    torch.uint32: "u32",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float64: "double",
}
_BITS = {1: "u8", 2: "u16", 4: "u32", 8: "i64"}
HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
EIGHTHS = {torch.float8_e4m3fn: "float8_e4m3", torch.float8_e5m2: "float8_e5m2"}
NARROW = HALVES | EIGHTHS


@dataclasses.dataclass(frozen=True)
class Target:
    """As `TenonTarget` in tenon/ext/compile.h."""

    group_size: int
    vector_width: int
    float64: int
    keeps_draws: int
    argument_bytes: int
    compute_units: int

    @property
    def serial(self) -> bool:
        return self.group_size == 1

    @property
    def argument_words(self) -> int:
        # Larger structs are slow to launch.
        return min(self.argument_bytes, 4096) // 8

    def computes(self, dtype: torch.dtype) -> bool:
        return dtype in _NUMBERS and (dtype != torch.float64 or bool(self.float64))

    def type_of(self, dtype: torch.dtype) -> str:
        """A variable of a dtype that has no arithmetic holds its bits, and so can be moved."""
        if self.computes(dtype):
            return _NUMBERS[dtype]
        if dtype.itemsize not in _BITS:
            raise UnsupportedError(f"it has elements of {dtype}")
        return _BITS[dtype.itemsize]

    def element_of(self, dtype: torch.dtype) -> str:
        return "u8" if dtype == torch.bool else self.type_of(dtype)


@functools.cache
def target_of(device: int) -> Target | None:
    """None if the driver has no compiler for the device."""
    described = _native.portable_target(device)
    return None if described is None else Target(**described)


def target_of_node(node: BaseSchedulerNode) -> Target:
    device = node.get_device()
    target = None if device is None else target_of(device.index)
    assert target is not None
    return target


def has_compiler() -> bool:
    return all(target_of(index) for index in range(_devices.device_count()))


def keeps_draws() -> bool:
    """Whether random operators must draw as they do without a compiler, and so as in eager code."""
    targets = map(target_of, range(_devices.device_count()))
    return any(each and each.keeps_draws for each in targets)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW else dtype


def literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        whole = int(number) if math.isfinite(number) else limits.max if number > 0 else limits.min
        return f"(({_NUMBERS[dtype]}){whole % 2**64:#x}UL)" if whole < 0 else _whole(whole, dtype)
    real = ctypes.c_float(number).value if dtype == torch.float32 else float(number)
    if math.isfinite(real):
        return f"({real!r}{'f' if dtype == torch.float32 else ''})"
    special = "NOT_A_NUMBER" if math.isnan(real) else "INF" if real > 0 else "-INF"
    return f"(({_NUMBERS[dtype]}){special})"


def _whole(number: int, dtype: torch.dtype) -> str:
    return f"{number}L" if dtype == torch.int64 else f"(({_NUMBERS[dtype]}){number}L)"
