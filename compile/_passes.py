"""Changes to a graph, just before Inductor lowers it."""

from typing import Any

import torch
from torch.fx import Graph, Node

_aten = torch.ops.aten


def _call_before(node: Node, operator: Any, *arguments: Any, **options: Any) -> Node:
    with node.graph.inserting_before(node), node.meta["val"].fake_mode:
        made = node.graph.call_function(operator, arguments, options)
        values = torch.fx.map_arg(arguments, lambda each: each.meta["val"])
        made.meta["val"] = operator(*values, **options)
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


def unmask_puts(graph: Graph) -> None:
    """Where an embedding's gradient stays an operator, its masking and clamping can still fuse."""
    masked_put = _aten._unsafe_masked_index_put_accumulate.default
    for node in graph.find_nodes(op="call_function", target=masked_put):
        table, mask, (index, *others), values = node.args
        rows = table.meta["val"].shape[0] if table.meta["val"].dim() > 0 else None
        if others or index is None or not isinstance(rows, int) or rows == 0:
            continue
        index = _call_before(node, _aten.clamp_min.default, index, -rows)
        index = _call_before(node, _aten.clamp_max.default, index, rows - 1)
        like = values.meta["val"]
        zero = _call_before(node, _aten.full.default, [], 0, dtype=like.dtype, device=like.device)
        values = _call_before(node, _aten.where.self, mask, values, zero)
        _replace(node, _call_before(node, _aten.index_put.default, table, [index], values, True))
