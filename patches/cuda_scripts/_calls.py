"""Replacements that send a CUDA script's devices and backends to Tenon.

The name "cuda" is mapped where it is used. The functions are replaced, although a TorchFunctionMode
could see their calls: a mode slows every operator, and is off in new threads and in the hooks of a
backward pass.
"""

import functools
import inspect
import re
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_tenon import _device
from torch_tenon._name import DEVICE

from .._installation import Override
from .._patch import Stock
from ._callers import CORE, is_script, script_is_calling
from ._devices import _on_tenon, as_cuda, heard_by_caller, mapped

_default_type = {"is_cuda": False}


def _move(
    stock: Stock,
    self: torch.Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Any:
    if device is None or isinstance(device, int):
        device = DEVICE if device is None else f"{DEVICE}:{device}"
    elif torch.device(device := mapped(device)).type != DEVICE:
        raise RuntimeError(f"Tensor.cuda needs a cuda device, but got {device}")
    return self.to(device, non_blocking=non_blocking, memory_format=memory_format)


def _parser(stock: Stock) -> Stock:
    """A plain function, since Dynamo's import fails if it finds anything else under this name."""
    return functools.wraps(stock)(lambda *args, **kwargs: _on_tenon(stock, *args, **kwargs))


def _is_cuda(stock: Stock, self: Any) -> Any:
    holder = self.data if isinstance(self, torch.nn.utils.rnn.PackedSequence) else self
    # Not by way of the original, which a script's TorchFunctionMode would call again as its own.
    return script_is_calling() if holder.device.type == DEVICE else stock(self)


def _device_type(stock: Stock, self: Any) -> Any:
    kind = stock(self)
    return heard_by_caller(kind) if kind == DEVICE else kind


def _cpu_type(kind: Any) -> Any:
    """`torch.FloatTensor` for `torch.cuda.FloatTensor` or its name, and None for all else."""
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else kind
    found = re.fullmatch(r"torch\.cuda\.(\w+Tensor)", name) if isinstance(name, str) else None
    return found and getattr(torch, found[1], None)


def _convert(stock: Stock, self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if kind := _cpu_type(dtype):
        device = self.device if self.device.type == DEVICE else DEVICE
        return self.to(device, kind.dtype, *args, **kwargs)
    result = stock(self, dtype, *args, **kwargs)
    if dtype is None and script_is_calling():
        return result.replace(f"torch.{DEVICE}.", "torch.cuda.")
    return result


def _typename(stock: Stock, obj: Any, /) -> Any:
    name = stock(obj)
    return name.replace(f"torch.{DEVICE}.", "torch.cuda.") if script_is_calling() else name


def _set_default_tensor_type(stock: Stock, kind: Any) -> None:
    cpu_type = _cpu_type(kind)
    stock(cpu_type or kind)
    # A change between two CPU types leaves the choice of `set_default_device` alone.
    if cpu_type or _default_type["is_cuda"]:
        torch.set_default_device(DEVICE if cpu_type else None)
    _default_type["is_cuda"] = bool(cpu_type)


def _restore_location(stock: Stock, map_location: Any) -> Any:
    """What the script saved from "cuda:0" is marked "tenon:0"."""
    if isinstance(map_location, dict):
        map_location = {mapped(key): value for key, value in map_location.items()} | map_location
    elif callable(choose := map_location) and is_script(getattr(choose, "__module__", "") or ""):
        return stock(lambda storage, name: choose(storage, as_cuda(name)))
    return stock(map_location)


def _tensor_type(stock: Any) -> type:
    """Stands in for `torch.cuda.FloatTensor` and its like."""
    kind = _cpu_type(stock)

    class Meta(type):
        def __call__(cls, *args: Any, device: Any = DEVICE) -> Any:
            if len(args) == 1 and isinstance(args[0], torch.Tensor):
                return args[0].type(f"torch.cuda.{cls.__name__}")
            return kind(*args).to(device)

        def __instancecheck__(cls, value: object) -> bool:
            on_device = isinstance(value, torch.Tensor) and value.device.type == DEVICE
            return on_device and getattr(value, "dtype", None) == kind.dtype

    members = {name: getattr(stock, name) for name in ("dtype", "layout", "is_cuda", "is_sparse")}
    return Meta(stock.__name__, (), {"__module__": "torch.cuda", **members})


def _fork_rng(stock: Stock, devices: Any = None, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 4:
        kwargs.setdefault("device_type", DEVICE)
    return _on_tenon(stock, None if devices is None else [*map(mapped, devices)], *args, **kwargs)


def _find_builtin(stock: Stock, fn: Any) -> Any:
    """TorchScript knows operators by the identity of their functions."""
    found = stock(fn)
    return stock(fn._original) if not found and isinstance(fn, Override) else found


def _make_scaler(stock: Stock, self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    stock(self, mapped(device), *args, **kwargs)


def _autocast_state(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """With no device type, these functions mean CUDA."""
    if "device_type" not in kwargs and not (args and isinstance(args[0], str)):
        return stock(DEVICE, *args, **kwargs) if script_is_calling() else stock(*args, **kwargs)
    # Some models of Transformers name CUDA to turn its autocast off.
    if script_is_calling(aware=CORE):
        return _on_tenon(stock, *args, **kwargs)
    return stock(*args, **kwargs)


def _autocast_gpu_dtype(stock: Stock) -> Any:
    return torch.get_autocast_dtype(DEVICE) if script_is_calling() else stock()


def _backend(value: Any) -> Any:
    """Tenon's backend takes CPU tensors too, so it stands for all of "cpu:gloo,cuda:nccl"."""
    names = re.split("[:,]", value.lower()) if isinstance(value, str) else []
    return DEVICE if "nccl" in names else value


def _with_backend(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    # PartialState takes it among its other keywords.
    for named in (call.arguments, call.arguments.get("kwargs", {})):
        if "backend" in named:
            named["backend"] = _backend(named["backend"])
    return _on_tenon(stock, *call.args, **call.kwargs)


def _get_backend(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    backend = _on_tenon(stock, *args, **kwargs)
    return "nccl" if backend == DEVICE and script_is_calling() else backend


def _has_cuda(stock: Stock) -> Any:
    return _device.is_available() if script_is_calling() else stock()


def _has_backend(stock: Stock, backend: str) -> Any:
    return stock(_backend(backend) if script_is_calling() else backend)


def _one_device_only(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    if len(self.device_ids) > 1:
        warnings.warn(
            f"DataParallel will use only {self.src_device_obj}, since its copies between devices "
            "are CUDA's. For several devices, use DistributedDataParallel.",
            RuntimeWarning,
            stacklevel=3,
        )
        del self.device_ids[1:]


def _scatter(stock: Stock, self: Any, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
    moved = tree_map_only(torch.Tensor, lambda x: x.to(self.src_device_obj), (inputs, kwargs or {}))
    return moved[:1], moved[1:]


def _profile(stock: Stock, self: Any, *, activities: Any = None, **kwargs: Any) -> None:
    kinds = torch.profiler.ProfilerActivity
    if activities is not None:
        activities = [kinds.PrivateUse1 if each == kinds.CUDA else each for each in activities]
    stock(self, activities=activities, **kwargs)


def _autograd_profile(
    stock: Stock, self: Any, *args: Any, use_cuda: bool = False, **kwargs: Any
) -> None:
    _on_tenon(stock, self, *args, **(kwargs | {"use_device": "cuda"} if use_cuda else kwargs))
