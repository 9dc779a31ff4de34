"""`torch.device` as a CUDA script sees it.

The script has one kind of device object, the tenon device's: `torch.device("cuda")` makes one too.
So devices compare and hash as on CUDA, and torch accepts them everywhere. Only their names depend
on who asks.
"""

import codecs
import functools
import linecache
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from torch_tenon._C import cuda_scripts as _native
from torch_tenon._name import DEVICE

from .._patch import Stock
from ._callers import CORE, REPLACEMENTS, caller, is_script, run_when_traced

_STOCK = {name: vars(torch.device)[name] for name in ("type", "__str__", "__repr__", "__reduce__")}
_stock_type = _STOCK["type"].__get__
# A whole word, since a device may be called "ice".
_OWN_NAME = re.compile(rf"\b{DEVICE}\b")
# These parts of torch and Tenon make devices only of the script's names and files.
_PARSERS = (
    "torch.serialization",
    "torch._weights_only_unpickler",
    "torch.distributed.remote_device",
    "torch.export.passes",
    "torch_tenon._device",
    "torch_tenon.patches._installation",
    "torch_tenon.patches._torch._checkpoints",
)
# By index, the objects that stand for what the script asked for as "cuda".
_asked_as_cuda: dict[int | None, torch.device] = {}


class CudaName(str):
    """CUDA's name for a tenon device, which also passes for the device's own."""

    __slots__ = ()

    def _both(self) -> tuple[str, str]:
        return self[:], self[:].replace("cuda", DEVICE)

    def __eq__(self, other: object) -> bool:
        return other in self._both()

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __contains__(self, part: str) -> bool:  # type: ignore[override]
        return any(part in name for name in self._both())

    def startswith(self, *args: Any) -> bool:
        return any(name.startswith(*args) for name in self._both())

    def __reduce__(self) -> Any:
        """A plain string, by the only function for that which `weights_only` allows."""
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


def as_cuda(name: str) -> str:
    return CudaName(_OWN_NAME.sub("cuda", name)) if name.startswith(DEVICE) else name


@functools.cache
def _may_name_tenon(filename: str) -> bool:
    source = linecache.getlines(filename)
    return not source or any(DEVICE in line for line in source)


def name_for(frame: FrameType | None, name: str, passing: tuple[str, ...] = ()) -> str:
    """`name`, which speaks of the tenon device, as the code in `frame` is to hear it."""
    module, asker = caller(frame, passing)
    if not is_script(module):
        return name
    name = _OWN_NAME.sub("cuda", name)
    # Others get a plain string, since YAML and the like refuse a subclass.
    return CudaName(name) if asker and _may_name_tenon(asker.f_code.co_filename) else name


@run_when_traced
def heard_by_caller(name: str) -> str:
    """The same for the caller of a replacement."""
    return name_for(sys._getframe(1), name, REPLACEMENTS)


def _answering(stock: Callable[[torch.device], str]) -> Callable[[torch.device], str]:
    @run_when_traced
    def answer(device: torch.device) -> str:
        if _stock_type(device) != DEVICE:
            return stock(device)
        return name_for(sys._getframe().f_back, stock(device))

    return answer


def mapped(value: Any) -> Any:
    """Tenon's device for CUDA's, in the same form. Any other value is returned as it is."""
    if isinstance(value, torch.device):
        return torch.device(DEVICE, value.index) if value.type == "cuda" else value
    if isinstance(value, str) and (value == "cuda" or value.startswith("cuda:")):
        return DEVICE + value[4:]
    return value


def _on_tenon(function: Stock, /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(mapped, args), **{key: mapped(value) for key, value in kwargs.items()})


def _construct(stock: Stock, cls: type, args: Any, kwargs: Any = None) -> Any:
    return _on_tenon(stock, cls, *args, **(kwargs or {}))


def _is_for_the_script() -> bool:
    """torch keeps its own CUDA devices, under which it files Gloo and looks for NCCL."""
    return is_script(caller(sys._getframe(1).f_back, _PARSERS, ())[0], CORE)


def _construct_device(stock: Stock, cls: type, args: Any, kwargs: Any = None) -> Any:
    made = stock(cls, *args, **(kwargs or {}))
    if _stock_type(made) != "cuda" or not _is_for_the_script():
        return made
    return _asked_as_cuda.setdefault(made.index, stock(cls, DEVICE, made.index))


def _reduce(device: torch.device) -> Any:
    """A checkpoint that holds the script's settings must still open where there is no Tenon."""
    make, (kind, *index) = _STOCK["__reduce__"](device)
    if device is _asked_as_cuda.get(device.index) and _is_for_the_script():
        kind = "cuda"
    return make, (kind, *index)


_ATTRIBUTES = {
    "type": property(_answering(_stock_type)),
    "__str__": _answering(_STOCK["__str__"]),
    "__repr__": _answering(_STOCK["__repr__"]),
    "__reduce__": _reduce,
}
_CONSTRUCTORS = {
    torch.device: _construct_device,
    **dict.fromkeys((torch.Stream, torch.Event, torch.Generator), _construct),
}


def _set(attributes: dict[str, Any], constructors: dict[Any, Any]) -> None:
    for name, value in attributes.items():
        _native.set_type_attribute(torch.device, name, value)
    for kind, constructor in constructors.items():
        _native.replace_constructor(kind, constructor)
    # Compiled code holds the old answers. A Dynamo that is still being imported has no such code.
    if forget := getattr(sys.modules.get("torch._dynamo"), "reset_code_caches", None):
        forget()


turn_on = functools.partial(_set, _ATTRIBUTES, _CONSTRUCTORS)
turn_off = functools.partial(_set, _STOCK, dict.fromkeys(_CONSTRUCTORS))
