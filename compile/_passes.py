"""Changes to a graph that Inductor would otherwise lower wrongly."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from torch_tenon._name import DEVICE

from ._lowering import keep_operator

_aten = torch.ops.aten


def _calls(graph: Graph, *operators: Any) -> list[Any]:
    """Those whose result is on the device."""
    found = (graph.find_nodes(op="call_function", target=operator) for operator in operators)
    results = ((node, tree_leaves(node.meta["val"])[0]) for nodes in found for node in nodes)
    return [node for node, result in results if result.device.type == DEVICE]


def _call_before(node: Node, operator: Any, *arguments: Any) -> Node:
    with node.graph.inserting_before(node), node.meta["val"].fake_mode:
        made = node.graph.call_function(operator, arguments)
        values = torch.fx.map_arg(arguments, lambda each: each.meta["val"])
        made.meta["val"] = operator(*values)
    return made


def _flatten_before_searching(graph: Graph) -> None:
    """For an unknown device, Inductor's argmax over all elements counts them in memory order."""
    for node in _calls(graph, _aten.argmax.default, _aten.argmin.default):
        tensor, dim = (*node.args, node.kwargs.get("dim"))[:2]
        if dim is None and tensor.meta["val"].dim() > 1:
            flat = _call_before(node, _aten.reshape.default, tensor, [-1])
            found, shape = _call_before(node, node.target, flat, 0), list(node.meta["val"].shape)
            node.replace_all_uses_with(_call_before(node, _aten.reshape.default, found, shape))
            graph.erase_node(node)


def _keep_max_pools(graph: Graph) -> None:
    """Inductor unrolls a small window. Any other becomes an argmax with that same fault."""
    large = _aten.max_pool2d_with_indices, _aten.max_pool3d_with_indices
    uneven = _aten.adaptive_max_pool2d, _aten.fractional_max_pool2d, _aten.fractional_max_pool3d
    for node in _calls(graph, *(each.default for each in (*large, *uneven))):
        keep_operator(node)
    for node in _calls(graph, torch.ops.prims._low_memory_max_pool_with_offsets.default):
        window, count = node.args[1], node.meta["val"][0].numel()
        is_small = all(isinstance(size, int) for size in window) and math.prod(window) < 25
        if not is_small or statically_known_true(count == 1):
            keep_operator(node)


def _move_first_operands(graph: Graph) -> None:
    """Inductor puts these results on the first operand's device, even a CPU scalar's."""
    for node in _calls(graph, _aten.addcmul.default, _aten.addcdiv.default):
        first, device = node.args[0], node.meta["val"].device
        if first.meta["val"].device != device:
            node.update_arg(
                0, _call_before(node, torch.ops.prims.device_put.default, first, device)
            )


def _keep_average_pools(graph: Graph) -> None:
    """With `ceil_mode`, Inductor's gradient of an average divides the last window by too much.

    It also fails on a size that is given once for all the dimensions.
    """
    gradients = _aten.avg_pool2d_backward.default, _aten.avg_pool3d_backward.default
    for node in _calls(graph, *gradients):
        *sizes, ceil_mode = node.args[2:6]
        if ceil_mode or 1 in map(len, sizes):
            keep_operator(node)


def _round_before_comparing(graph: Graph) -> None:
    """Fused 16-bit values are rounded only if they are stored, and then no longer equal themselves.

    The gradient of a maximum would find no element that equals it, and divide by that count.
    """
    comparisons = _aten.eq, _aten.ne, _aten.lt, _aten.le, _aten.gt, _aten.ge
    for node in _calls(graph, *(each.Tensor for each in comparisons)):
        node.meta["low_precision_pointwise_barrier"] = True


def _keep_scaled_products(graph: Graph) -> None:
    """Inductor insists on CUDA's strides, and hands the block scales of the second operator to the
    first, which reads them in another order."""
    for node in _calls(graph, _aten._scaled_mm.default, _aten._scaled_mm_v2.default):
        keep_operator(node)


def correct(graph: Graph) -> None:
    for change in (
        _flatten_before_searching,
        _keep_max_pools,
        _move_first_operands,
        _keep_average_pools,
        _round_before_comparing,
        _keep_scaled_products,
    ):
        change(graph)
