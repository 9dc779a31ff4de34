"""Replacements for `torch.compile`. They import the compiler only when it calls them."""

import inspect
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from torch_tenon import _device
from torch_tenon._name import DEVICE

from .._patch import Stock


def _register_devices(stock: Stock) -> None:
    from torch_tenon._compile import _interface

    stock()
    _interface.register()


def _compile_fx(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    from torch_tenon._compile import _routes

    return _routes.compile_graph(stock, inspect.signature(stock).bind(*args, **kwargs).arguments)


def _is_cpu(stock: Stock, x: Any) -> bool:
    from torch._inductor.ir import get_device_type

    return bool(stock(x) or get_device_type(x) == DEVICE)


def _outranks_the_cpu(stock: Stock, device: str | None) -> bool:
    """Otherwise `cpu_scalar * tensor` would be computed for the CPU."""
    return bool(stock(device) or device == DEVICE)


def _constant_divisor(stock: Stock, x: Any) -> Any:
    """Off the CPU, Inductor would multiply by its reciprocal, and 41 / 41 would be below 1."""
    from torch._inductor.ir import IRNode, get_device_type
    from torch._inductor.virtualized import V

    own = get_device_type(x) if isinstance(x, IRNode) else None
    return None if DEVICE in (*V.graph.device_types, own) else stock(x)


def _remove_zero_bias(stock: Stock, gm: Any, uniform_values: dict[Any, Any]) -> None:
    def on_tenon(node: Any) -> bool:
        value = node.meta.get("val")
        return isinstance(value, torch.Tensor) and value.device.type == DEVICE

    stock(gm, {node: value for node, value in uniform_values.items() if not on_tenon(node)})


def _device_hint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    hint = stock(*args, **kwargs)
    return "cpu" if hint == DEVICE else hint


def _as_on_cpu(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    def twin(value: Any) -> Any:
        if not isinstance(value, FakeTensor) or value.device.type != DEVICE:
            return value
        with value.fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")

    return stock(*tree_map(twin, args), **tree_map(twin, kwargs))


def _drawing_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """The tenon device whose generator an operator draws from, if any."""
    places = [each.device if isinstance(each, torch.Tensor) else each for each in args]
    found = kwargs.get("device") or next((p for p in places if isinstance(p, torch.device)), "cpu")
    return device if (device := torch.device(found)).type == DEVICE else None


def _run_and_save_rng_state(stock: Stock, self: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    device = _drawing_device(args, kwargs)
    if device is None:
        return stock(self, op, *args, **kwargs)
    with _disable_current_modes():
        # The graph was laid out for a state of the CPU's size.
        state, own = torch.get_rng_state(), _device.random.get_rng_state(device)
        state[: len(own)] = own
    return state, op(*args, **kwargs)


def _run_with_rng_state(
    stock: Stock, self: Any, rng_state: torch.Tensor, op: Any, *args: Any, **kwargs: Any
) -> Any:
    device = _drawing_device(args, kwargs)
    if device is None or type(rng_state) is not torch.Tensor:
        return stock(self, rng_state, op, *args, **kwargs)
    current = _device.random.get_rng_state(device)
    _device.random.set_rng_state(rng_state[: len(current)].clone(), device)
    try:
        return op(*args, **kwargs)
    finally:
        _device.random.set_rng_state(current, device)
