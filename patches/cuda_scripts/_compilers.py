"""Replacements in Dynamo and TorchScript, which read a script's code where Python would run it."""

import ast
import types
import warnings
from typing import Any

from .._patch import Stock
from ._callers import is_script
from ._devices import CudaName

_PATCHES = __file__.rsplit("/", 2)[0] + "/"
_warned: dict[Any, Any] = {}


def _skips_frame(stock: Stock, obj: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo may trace through a replacement, but not compile one that runs between graphs.

    Its answer depends on its caller, on which Dynamo would put no guard.
    """
    if isinstance(obj, types.CodeType) and obj.co_filename.startswith(_PATCHES):
        return True
    return stock(obj, *args, **kwargs)


def _constant_types(stock: set[type]) -> set[type]:
    return stock | {CudaName}


def _is_safe_constant(stock: Stock, v: Any) -> Any:
    return isinstance(v, CudaName) or stock(v)


def _asks_about_cuda(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr="is_cuda") | ast.Attribute(ast.Attribute(attr="device"), "type"):
            return True
        case ast.Constant(str(text)):
            return text.partition(":")[0] == "cuda"
    return False


def _parse_for_torchscript(stock: Stock, fn: Any) -> Any:
    parsed = stock(fn)
    module = getattr(fn, "__module__", None) or ""
    for node in ast.walk(parsed.ast) if is_script(module) else ():
        if isinstance(node, ast.expr) and _asks_about_cuda(node):
            warnings.warn_explicit(
                "TorchScript sees the tenon device as it is, and not as CUDA, so this line may "
                "take the other branch. Run with PYTORCH_JIT=0, or use torch.compile.",
                RuntimeWarning,
                parsed.filename or module,
                parsed.file_lineno + node.lineno - 1,
                module,
                _warned.setdefault(module, {}),
            )
    return parsed
