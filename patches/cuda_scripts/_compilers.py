"""Replacements in Dynamo and TorchScript, which read a script's code where Python would run it."""

import ast
import types
import warnings
from collections.abc import Iterator
from typing import Any

from torch_tenon import _device
from torch_tenon._name import DEVICE

from .._patch import Stock
from ._callers import is_script
from ._devices import CudaName, mapped

_PATCHES = __file__.rsplit("/", 2)[0] + "/"
_warned: dict[Any, Any] = {}


def _skips_frame(stock: Stock, obj: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo may trace through a replacement, but not compile one that runs between graphs.

    Its answer depends on its caller, on which Dynamo would put no guard.
    """
    if isinstance(obj, types.CodeType) and obj.co_filename.startswith(_PATCHES):
        return True
    return stock(obj, *args, **kwargs)


def _device_context(stock: Any) -> Any:
    """Dynamo has code of its own for `torch.cuda.device`. This has it trace Tenon's class."""

    def create(tx: Any, device: Any) -> Any:
        from torch._dynamo.source import AttrSource
        from torch._dynamo.variables import VariableTracker

        source = AttrSource(tx.import_source(_device.__name__), "device")
        context = VariableTracker.build(tx, _device.device, source)
        return context.call_function(tx, [VariableTracker.build(tx, mapped(device))], {})

    return staticmethod(create)


def _constant_types(stock: set[type]) -> set[type]:
    return stock | {CudaName}


def _is_safe_constant(stock: Stock, v: Any) -> Any:
    return isinstance(v, CudaName) or stock(v)


def _questions_in(tree: ast.AST) -> Iterator[ast.expr]:
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr="is_cuda" | "is_autocast_enabled"):
                yield node
            case ast.Attribute(attr="type") if node not in called:
                yield node
            case ast.Constant(str(text)) if text.partition(":")[0] == "cuda":
                yield node


def _parse_for_torchscript(stock: Stock, fn: Any) -> Any:
    parsed = stock(fn)
    module = getattr(fn, "__module__", None) or ""
    for node in _questions_in(parsed.ast) if is_script(module) else ():
        warnings.warn_explicit(
            f"TorchScript sees the {DEVICE} device as it is, and not as CUDA, so this line may "
            "take the other branch. Run with PYTORCH_JIT=0, or use torch.compile.",
            RuntimeWarning,
            parsed.filename or module,
            parsed.file_lineno + node.lineno - 1,
            module,
            _warned.setdefault(module, {}),
        )
    return parsed
