"""Chooses how Inductor lowers one node, whatever it does with that operator elsewhere."""

from collections.abc import Callable
from typing import Any

from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch.fx import Node


def lower_with(node: Node, lower: Callable[..., Any]) -> None:
    """`lower` takes and gives Inductor's tensors, like the replacement of one of its patterns."""
    operator: Any = node.target

    def lowered(*args: Any, **kwargs: Any) -> Any:
        # The branches of `cond` and the like are also run on fake tensors, to find their shapes.
        being_lowered = getattr(getattr(V.graph, "current_node", None), "target", None) is lowered
        return (lower if being_lowered else operator)(*args, **kwargs)

    vars(lowered).update(
        _inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=operator
    )
    node.target = lowered


def keep_operator(node: Node) -> None:
    """With Inductor's `should_fallback`, the node could later be made to work in place, and its
    result's memory would then be given to another tensor."""
    lower_with(node, lowering.fallback_handler(node.target, add_to_fallback_set=False))
