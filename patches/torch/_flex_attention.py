"""Lets `flex_attention` reach the device's kernels, which are in `torch_tenon._compile.flex`."""

import contextlib
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.utils import _python_dispatch, checkpoint

from torch_tenon._name import DEVICE

from .._patch import Patch, Stock, Target


def _validate_device(
    stock: Stock, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> None:
    if query.device.type != DEVICE:
        stock(query, key, value)


def _trace_gradient(stock: Stock, score_mod: Any, index_values: Any, other_buffers: Any) -> Any:
    if index_values[0].device.type != DEVICE:
        return stock(score_mod, index_values, other_buffers)
    from torch._dynamo.convert_frame import compile_lock
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    selective = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
    # Tracing is global, and other threads may be at it.
    with compile_lock, contextlib.ExitStack() as stack:
        # A checkpoint would take what the trace saves for its own, and recompute it in the trace.
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
        while isinstance(_python_dispatch._get_current_dispatch_mode(), selective):
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        # A float that has changed is read from a tensor. That needs a symbol, which stays inside.
        if (mode := detect_fake_mode(index_values)) is None:
            mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
            index_values = tuple(map(mode.from_tensor, index_values))
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        return stock(score_mod, index_values, other_buffers)


ROWS = (
    Patch(
        "flex_attention",
        "Older versions of torch's `flex_attention` refuse every device that is not on their "
        "list. The patch lets Tenon's tensors through.",
        (
            Target(
                ("torch.nn.attention.flex_attention:_validate_device",),
                "query, key, value",
                _validate_device,
            ),
        ),
        checked_with="2.16",
    ),
    Patch(
        "flex_attention_gradient",
        "torch fails to trace the gradient of a `score_mod` inside an uncompiled activation "
        "checkpoint, or, in older versions, once a float that it captures has changed. The patch "
        "lets both train.",
        (
            Target(
                ("torch._higher_order_ops.flex_attention:create_fw_bw_graph",),
                "score_mod, index_values, other_buffers",
                _trace_gradient,
            ),
        ),
    ),
)
