"""Describes the user's functions as text, which an operator can take and Inductor can cache.

The text is JSON: steps of ATen operators on one score, and which steps are the results. It is all
that is needed to run the functions, so equal texts are equal functions, in any process.
"""

import json
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tenon._name import DEVICE

PLACES = ("batch", "head", "query", "key")
NARROW = (torch.bfloat16, torch.float16)
INDEX, SCATTER = "aten.index.Tensor", "flex_lib.zeros_and_scatter.default"

_aten = torch.ops.aten
_OPERATOR = "tenon_flex_operator"
# Where the functions on symbolic sizes live.
_NUMBER_MODULES = ("_operator", "builtins", "math", "torch")
_COPIES = (
    _aten.alias.default,
    _aten.clone.default,
    _aten.detach.default,
    _aten.lift_fresh_copy.default,
)


def _refuse(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"flex_attention: a score_mod or mask_mod on the {DEVICE} device cannot {what}. Do that "
        "before the call, and have the function index the result."
    )


def _name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        # The backward pass calls the function again, and must get the same scores.
        if torch.Tag.nondeterministic_seeded in target.tags:
            raise _refuse("draw random numbers")
        if target._schema.is_mutable:
            raise _refuse(f"change a tensor in place, as {target} does")
        return str(target)
    if getattr(target, "__module__", None) not in _NUMBER_MODULES:
        raise _refuse(f"call {target}")
    return f"{target.__module__}:{target.__name__}"


def remember_operators(graph: Graph) -> None:
    """The backend's passes may put a lowering in place of a node's operator."""
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            node.meta[_OPERATOR] = node.target


def _operator_of(node: Node) -> Any:
    is_lowering = hasattr(node.target, "_inductor_lowering_function")
    return node.meta.get(_OPERATOR, node.target) if is_lowering else node.target


def function_named(name: str) -> Any:
    module, _, function = name.rpartition(":")
    if module:
        return getattr(sys.modules[module], function)
    return operator.attrgetter(name)(torch.ops)


def _encode(value: Any, steps: dict[Node, int]) -> Any:
    if isinstance(value, Node):
        return {"step": steps[value]}
    if isinstance(value, list | tuple):
        return [_encode(each, steps) for each in value]
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        # The functions were traced on scores of the query's dtype, and will get wider ones.
        return {"torch": str(torch.float32 if value in NARROW else value).removeprefix("torch.")}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise _refuse(f"pass a {type(value).__name__} to an operator")


class _Steps:
    """Each is a name, arguments, keyword arguments, and its result's rank if that is a tensor."""

    def __init__(self) -> None:
        self.steps: list[tuple[str, Any, Any, int | None]] = []
        self._known: dict[str, int] = {}

    def add(self, name: str, args: Any = (), kwargs: Any = None, rank: int | None = 0) -> int:
        """The gradient's function repeats much of the score's, which is kept once."""
        step = (name, args, kwargs or {}, rank)
        place = self._known.setdefault(json.dumps(step), len(self.steps))
        if place == len(self.steps):
            self.steps.append(step)
        return place

    def _join_lookups(self, table: dict[str, int], indices: list[Any]) -> list[Any]:
        """`bias[head][query]` becomes `bias[head, query]`, which copies no row of `bias`."""
        name, args, _, _ = self.steps[table["step"]]
        if name == INDEX and all(i and self.steps[i["step"]][3] == 0 for i in args[1] + indices):
            return [args[0], args[1] + indices]
        return [table, indices]

    def _add_constant(self, tensor: torch.Tensor) -> int:
        with unset_fake_temporarily():
            values = tensor.tolist()
        options = {"dtype": _encode(tensor.dtype, {}), "device": _encode(tensor.device, {})}
        return self.add("constant", [values], options, tensor.dim())

    def add_function(self, function: GraphModule, inputs: Sequence[int]) -> list[int | None]:
        """Returns the steps of its results."""
        steps = dict(zip(function.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in function.graph.nodes:
            if node.op == "get_attr":
                constant = operator.attrgetter(node.target)(function)
                if not isinstance(constant, torch.Tensor):
                    raise _refuse("use control flow such as torch.cond")
                steps[node] = self._add_constant(constant)
            elif node.target in _COPIES:
                steps[node] = steps[node.args[0]]
            elif node.op == "call_function":
                name, args = _name(_operator_of(node)), _encode(node.args, steps)
                kwargs = {key: _encode(each, steps) for key, each in node.kwargs.items()}
                args = self._join_lookups(*args) if name == INDEX else args
                value = node.meta.get("val")
                rank = value.dim() if isinstance(value, torch.Tensor) else None
                steps[node] = self.add(name, args, kwargs, rank)
        results = function.graph.output_node().args[0]
        results = results if isinstance(results, list | tuple) else [results]
        return [steps[each] if isinstance(each, Node) else None for each in results]

    def add_result(self, function: GraphModule, inputs: Sequence[int], name: str) -> int:
        result, *others = self.add_function(function, inputs)
        if others or result is None or self.steps[result][3] != 0:
            raise ValueError(f"flex_attention: {name} must return one tensor with no dimensions.")
        return result


def describe(
    score_mod: GraphModule,
    mask_mod: GraphModule,
    joint: GraphModule | None,
    score_captures: Sequence[Any],
    mask_captures: Sequence[Any],
) -> str:
    """The graphs are of ATen operators. `joint` gives the gradients of `score_mod`'s inputs."""
    steps = _Steps()
    captures, counts = [], {"tensor": 0, "number": 0}
    for each in (*score_captures, *mask_captures):
        kind, rank = ("tensor", each.dim()) if isinstance(each, torch.Tensor) else ("number", None)
        captures.append(steps.add(kind, [counts[kind]], rank=rank))
        counts[kind] += 1
    of_score, of_mask = captures[: len(score_captures)], captures[len(score_captures) :]
    score, *places = map(steps.add, ("score", *PLACES))
    results: dict[str, Any] = {
        "kept": steps.add_result(mask_mod, [*places, *of_mask], "mask_mod"),
        "score": steps.add_result(score_mod, [score, *places, *of_score], "score_mod"),
    }
    if joint is not None:
        gradients = steps.add_function(joint, [score, *places, steps.add("gradient"), *of_score])
        results |= {"score_gradient": gradients[0], "gradients": gradients[1 + len(places) :]}
    return json.dumps({"steps": steps.steps, **results}, separators=(",", ":"))


def _is_functional_aten(function: GraphModule) -> bool:
    def fits(node: Node) -> bool:
        if "val" not in node.meta:
            return False
        if isinstance(node.target, torch._ops.OpOverload):
            return not node.target._schema.is_mutable
        # What is left may only compute sizes, and pick one of an operator's several results.
        return not any(isinstance(n.meta.get("val"), torch.Tensor) for n in node.all_input_nodes)

    return all(fits(node) for node in function.graph.nodes if node.op.startswith("call"))


def _trace(function: Callable[..., Any], scalars: Sequence[Any], captures: Sequence[Any]) -> Any:
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def on_copies(*inputs: Any) -> Any:
        # For `score += bias`.
        return function(*(each.clone() for each in inputs[: len(scalars)]), *inputs[len(scalars) :])

    def like(each: Any) -> Any:
        if not isinstance(each, torch.Tensor):
            return each
        return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=each.device)

    # Dynamo passes a float that has changed as a tensor, whose `item()` needs a symbol.
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        inputs = [like(each) for each in (*scalars, *captures)]
    with TransformGetItemToIndex():
        graph = make_fx(on_copies)(*inputs)
    if not _is_functional_aten(graph):
        graph = make_fx(torch.func.functionalize(graph))(*inputs)
    return graph


# Each function's latest trace, and the inputs that it holds for.
_traces = weakref.WeakKeyDictionary[GraphModule, tuple[Any, GraphModule]]()


def as_aten(function: GraphModule, scalars: Sequence[Any], captures: Sequence[Any]) -> GraphModule:
    """Outside `torch.compile`, the functions come as Dynamo's graphs of calls into torch."""
    from torch._dynamo.convert_frame import compile_lock

    if _is_functional_aten(function):
        return function
    inputs = [
        (each.shape, each.stride(), each.dtype, each.device) if torch.is_tensor(each) else each
        for each in (*scalars, *captures)
    ]
    latest = _traces.get(function)
    if latest is None or latest[0] != inputs:
        with compile_lock:  # Each device's backward pass has a thread, and tracing is global.
            latest = _traces[function] = inputs, _trace(function, scalars, captures)
    return latest[1]
