"""Traces the driver's own operators, whose functions of shapes may leave sizes to the data."""

from typing import Any

import torch
from torch._library.fake_impl import FakeImplCtx, set_ctx_getter
from torch._library.utils import lookup_op
from torch._subclasses.fake_impls import register_op_impl
from torch._subclasses.fake_tensor import FakeTensorMode, in_kernel_invocation_manager
from torch.utils._pytree import tree_leaves

from torch_tenon._C import ops as _native


def new_size() -> torch.SymInt:
    """The extension calls this for each such size."""
    context = torch.library.get_ctx()
    if context is None:
        raise RuntimeError("A result's size depends on the data, and meta tensors have none.")
    return context.new_dynamic_size()


def _trace(mode: FakeTensorMode, op: torch._ops.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    with set_ctx_getter(lambda: FakeImplCtx(mode, op)), in_kernel_invocation_manager(mode):
        results = op(*args, **kwargs)
    inputs = tree_leaves((args, kwargs))
    return mode.wrap_meta_outputs_with_default_device_logic(results, op, inputs, None)  # type: ignore[arg-type]


def register() -> None:
    """Unlike register_fake, this leaves the vendor's package free to register a fake kernel."""
    for name in _native.trace_named_kernels():
        register_op_impl(lookup_op(name))(_trace)
