"""Changes to a graph, just before Inductor lowers it."""

from typing import Any

import torch
from torch.fx import Graph, Node

from ._lowering import keep_operator

_aten = torch.ops.aten


def _calls(graph: Graph, *operators: Any) -> list[Any]:
    """Those whose result is on the device."""
    found = (graph.find_nodes(op="call_function", target=operator) for operator in operators)
    return [node for nodes in found for node in nodes if node.meta["val"].device.type == "tenon"]


def _call_before(node: Node, operator: Any, *arguments: Any) -> Node:
    with node.graph.inserting_before(node), node.meta["val"].fake_mode:
        made = node.graph.call_function(operator, arguments)
        values = torch.fx.map_arg(arguments, lambda each: each.meta["val"])
        made.meta["val"] = operator(*values)
    return made


def flatten_before_searching(graph: Graph) -> None:
    """For an unknown device, Inductor's argmax over all elements counts them in memory order."""
    for node in _calls(graph, _aten.argmax.default, _aten.argmin.default):
        tensor, dim = (*node.args, node.kwargs.get("dim"))[:2]
        if dim is None and tensor.meta["val"].dim() > 1:
            flat = _call_before(node, _aten.reshape.default, tensor, [-1])
            found, shape = _call_before(node, node.target, flat, 0), list(node.meta["val"].shape)
            node.replace_all_uses_with(_call_before(node, _aten.reshape.default, found, shape))
            graph.erase_node(node)


def move_first_operands(graph: Graph) -> None:
    """Inductor puts these results on the first operand's device, even a CPU scalar's."""
    for node in _calls(graph, _aten.addcmul.default, _aten.addcdiv.default):
        first, device = node.args[0], node.meta["val"].device
        if first.meta["val"].device != device:
            node.update_arg(
                0, _call_before(node, torch.ops.prims.device_put.default, first, device)
            )


def keep_operators_that_lower_wrongly(graph: Graph) -> None:
    """With `ceil_mode`, Inductor's gradient of an average divides the last window by too much.

    It also fails on a size that is given once for all the dimensions.
    """
    gradients = _aten.avg_pool2d_backward.default, _aten.avg_pool3d_backward.default
    for node in _calls(graph, *gradients):
        *sizes, ceil_mode = node.args[2:6]
        if ceil_mode or 1 in map(len, sizes):
            keep_operator(node)


def round_before_comparing(graph: Graph) -> None:
    """Fused 16-bit values are rounded only if they are stored, and then no longer equal themselves.

    The gradient of a maximum would find no element that equals it, and divide by that count.
    """
    comparisons = _aten.eq, _aten.ne, _aten.lt, _aten.le, _aten.gt, _aten.ge
    for node in _calls(graph, *(each.Tensor for each in comparisons)):
        node.meta["low_precision_pointwise_barrier"] = True
