"""Leaves to the device's operators whatever the dialect cannot express.

That shows only once Inductor has lowered and fused a graph. So a kernel that fails gives up the
nodes that it came from, and the graph is compiled again with those left as they are.
"""

import contextvars
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.ir import IndexPutFallback, IRNode, get_device_type
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node

from torch_tenon._name import DEVICE

from .._lowering import keep_operator, lower_with
from ._target import UnsupportedError

_aten = torch.ops.aten
_log = logging.getLogger(__name__)

# These need atomics, and are too common to pay for a second compilation.
_ADDING_SCATTERS = {_aten.scatter_add, _aten.scatter_reduce}
_PUTS = {_aten._unsafe_index_put, _aten.index_put}


@dataclasses.dataclass
class _Attempt:
    operators: set[str]
    """The names of the nodes that stay operators."""
    reasons: list[str] = dataclasses.field(default_factory=list)


_attempt: contextvars.ContextVar[_Attempt] = contextvars.ContextVar("attempt")


def _add_at(table: Any, indices: Any, values: Any, accumulate: bool = True) -> Any:
    """The operator works in place, on a copy that fuses with whatever made the table."""
    result = lowering.clone(table)
    IndexPutFallback(_aten.index_put_.default, result, indices, values, True)
    return result


def _add_masked_at(table: Any, mask: Any, indices: Any, values: Any) -> Any:
    """An embedding's gradient. All but the addition can still be fused."""
    clamped = [
        index and lowering.clamp(index, -size, size - 1)
        for index, size in zip(indices, table.get_size(), strict=False)
    ]
    return _add_at(table, clamped, lowering.where(mask, values, 0))


def _can_stay(node: Node) -> bool:
    # Inductor's own random operators ignore their seeds unless they are generated, and a backward
    # pass may draw the same numbers again.
    target = node.target
    return (
        isinstance(target, torch._ops.OpOverload)
        and not (target.is_view or target._schema.is_mutable)
        and not target.name().startswith("prims::inductor_")
    )


def mark(graph: Graph) -> None:
    given_up = _attempt.get(_Attempt(set())).operators
    for node in filter(_can_stay, graph.nodes):
        family = node.target.overloadpacket
        if node.name in given_up or family in _ADDING_SCATTERS:
            keep_operator(node)
        elif family is _aten._unsafe_masked_index_put_accumulate:
            lower_with(node, _add_masked_at)
        elif family in _PUTS and (*node.args, node.kwargs.get("accumulate"))[3]:
            lower_with(node, _add_at)


def give_up(nodes: Iterable[BaseSchedulerNode], error: UnsupportedError) -> None:
    attempt = _attempt.get()
    attempt.reasons.append(str(error))
    origins = [origin for node in nodes if node.node for origin in node.node.get_origins()]
    # Inductor has inlined the neighbours of the operator that is at fault.
    named = [each for each in origins if error.operation and error.operation in str(each.target)]
    attempt.operators.update(origin.name for origin in named or origins)


def require_all_written() -> None:
    """Ends an attempt that has failed, before Inductor can load or cache its code."""
    for fused in V.graph.scheduler.nodes:
        for node in fused.get_nodes() if fused.is_cpu() and not fused.is_extern() else ():
            buffers = (V.graph.try_get_buffer(read.name) for read in node.read_writes.reads)
            if any(get_device_type(each) == DEVICE for each in buffers if isinstance(each, IRNode)):
                give_up([node], UnsupportedError("code for the CPU would read the device's memory"))
    if reasons := _attempt.get(_Attempt(set())).reasons:
        raise NotImplementedError(
            f"torch.compile cannot write a {DEVICE} kernel, since {reasons[0]}."
        )


def _copy(module: GraphModule) -> GraphModule:
    """Inductor changes a graph as it compiles it, and leaves the constants alone."""
    twin = GraphModule(module, copy.deepcopy(module.graph))
    twin.meta = dict(module.meta)
    for name, child in list(twin.named_children()):
        if isinstance(child, GraphModule):
            setattr(twin, name, _copy(child))
    return twin


def compile_with_retries(
    compile_inner: Callable[..., Any], graph: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    operators: set[str] = set()
    while True:
        spare, attempt = _copy(graph), _Attempt(set(operators))
        token = _attempt.set(attempt)
        try:
            return compile_inner(graph, *args, **kwargs)
        except Exception:
            if not attempt.reasons or attempt.operators == operators:
                raise
        finally:
            _attempt.reset(token)
        _log.debug("%s stay operators: %s", attempt.operators - operators, attempt.reasons)
        graph, operators = spare, attempt.operators
