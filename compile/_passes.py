"""Changes to a graph, just before Inductor lowers it."""

from typing import Any

import torch
from torch.fx import Graph, Node

from ._lowering import keep_operator

_aten = torch.ops.aten


def _call_before(node: Node, operator: Any, *arguments: Any) -> Node:
    with node.graph.inserting_before(node), node.meta["val"].fake_mode:
        made = node.graph.call_function(operator, arguments)
        values = torch.fx.map_arg(arguments, lambda each: each.meta["val"])
        made.meta["val"] = operator(*values)
    return made


def _replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def flatten_before_searching(graph: Graph) -> None:
    """For an unknown device, Inductor's argmax over all elements counts them in memory order."""
    for search in (_aten.argmax.default, _aten.argmin.default):
        for node in graph.find_nodes(op="call_function", target=search):
            tensor, dim = (*node.args, node.kwargs.get("dim"))[:2]
            value = tensor.meta["val"]
            if dim is not None or value.dim() < 2 or value.device.type != "tenon":
                continue
            found = _call_before(
                node, search, _call_before(node, _aten.reshape.default, tensor, [-1]), 0
            )
            shape = list(node.meta["val"].shape)
            _replace(node, _call_before(node, _aten.reshape.default, found, shape))


def move_first_operands(graph: Graph) -> None:
    """Inductor puts addcmul's result on its first operand's device, even a CPU scalar's."""
    for node in graph.find_nodes(op="call_function", target=_aten.addcmul.default):
        first, device = node.args[0], node.meta["val"].device
        if device.type == "tenon" and first.meta["val"].device != device:
            node.update_arg(
                0, _call_before(node, torch.ops.prims.device_put.default, first, device)
            )


def keep_operators_that_lower_wrongly(graph: Graph) -> None:
    """With `ceil_mode`, Inductor's gradient of an average divides the last window by too much.

    It also fails on a size that is given once for all the dimensions.
    """
    for gradient in (_aten.avg_pool2d_backward.default, _aten.avg_pool3d_backward.default):
        for node in graph.find_nodes(op="call_function", target=gradient):
            *sizes, ceil_mode = node.args[2:6]
            if (ceil_mode or 1 in map(len, sizes)) and node.meta["val"].device.type == "tenon":
                keep_operator(node)


def round_before_comparing(graph: Graph) -> None:
    """Fused 16-bit values are rounded only if they are stored, and then no longer equal themselves.

    The gradient of a maximum would find no element that equals it, and divide by that count.
    """
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        for node in graph.find_nodes(op="call_function", target=getattr(_aten, name).Tensor):
            if node.meta["val"].device.type == "tenon":
                node.meta["low_precision_pointwise_barrier"] = True
