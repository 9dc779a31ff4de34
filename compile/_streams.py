"""Runs a graph on the streams that its nodes name, which only Inductor's GPU code would do."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from torch_tenon import _device
from torch_tenon._name import DEVICE

# Their subgraphs run again in the backward pass, when the streams' numbers mean nothing any more.
_CHECKPOINT, _CUSTOM_FUNCTION = "tag_activation_checkpoint", "autograd_function_apply"


def nodes(graph: GraphModule) -> Iterator[Node]:
    for module in graph.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def _stream_of(node: Node) -> int | None:
    stream: int | None = node.meta.get("custom", {}).get("stream")
    return stream


def named_in(graph: GraphModule) -> set[int]:
    return {stream for node in nodes(graph) if (stream := _stream_of(node)) is not None}


def _operator_of(node: Node) -> str | None:
    return node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def _switches(owner: torch.nn.Module, fetch: Node) -> bool:
    """Whether the node fetches a subgraph that names another stream than its caller's."""
    value = getattr(owner, str(fetch.target), None) if fetch.op == "get_attr" else None
    inherited = {_stream_of(user) for user in fetch.users}
    return isinstance(value, GraphModule) and bool(named_in(value) - inherited)


def _checkpoint(body: GraphModule, *inputs: Any, **_options: Any) -> Any:
    """Dynamo's operator leaves the replay of random numbers to a compiler."""
    return checkpoint(body, *inputs, use_reentrant=False)


class _OnStreams(torch.fx.Interpreter):
    def run_node(self, node: Node) -> Any:
        from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

        index = _stream_of(node)
        with _device.stream(None if index is None else get_external_object_by_index(index)):
            value = super().run_node(node)
        return _interpreted(value) if _switches(self.module, node) else value


def _interpreted(graph: GraphModule) -> Callable[..., Any]:
    return lambda *inputs: _OnStreams(graph).run(*inputs)


def runner(graph: GraphModule) -> Callable[..., Any]:
    for module in graph.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in module.graph.nodes:
            kind = _operator_of(node)
            if kind in (_CHECKPOINT, _CUSTOM_FUNCTION) and any(
                _switches(module, given) for given in node.all_input_nodes
            ):
                raise NotImplementedError(
                    f"torch.compile cannot switch {DEVICE} streams inside a checkpoint or an "
                    "autograd.Function. Switch around it, or leave it uncompiled."
                )
            if kind == _CHECKPOINT:
                node.target = _checkpoint
        module.recompile()
    return _interpreted(graph)
