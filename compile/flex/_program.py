"""Runs the steps of a description, which are written for one score, on many scores at once.

A value that is the same for every score is an ordinary tensor or number. One that *varies* has four
more dimensions in front, for batch, head, query and key, of size 1 where it does not vary.
"""

import dataclasses
import json
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ._description import INDEX, NARROW, PLACES, SCATTER, function_named

Values = dict[int, Any]
"""The results of steps, by their numbers."""

TILE_DIMS = len(PLACES)
_QUERY_AND_KEY = frozenset({2, 3})
_INPUTS = {
    "score": frozenset(range(TILE_DIMS)),
    "gradient": frozenset(range(TILE_DIMS)),
    **{name: frozenset({dim}) for dim, name in enumerate(PLACES)},
    **dict.fromkeys(("tensor", "number"), frozenset[int]()),
}
# These work element by element, but lack the tag that says so.
_ALSO_POINTWISE = {
    "aten._to_copy",
    "aten.floor_divide",
    "aten.full_like",
    "aten.ones_like",
    "aten.zeros_like",
    "prims.convert_element_type",
    "prims.fma",
}


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    rank: int | None
    """Of its result for one score, if that is a tensor."""
    function: Any
    operands: tuple[int, ...]
    varies: frozenset[int]
    """The dimensions of a tile along which its result may differ."""

    @property
    def operator(self) -> str:
        """The name without its overload."""
        return self.name.rpartition(".")[0]

    @property
    def per_score(self) -> bool:
        """Otherwise its results for a whole call take memory that is linear in the length."""
        return self.varies >= _QUERY_AND_KEY

    @property
    def is_arithmetic_on_numbers(self) -> bool:
        return ":" in self.name and self.function is not operator.getitem


def steps_in(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        for each in value:
            yield from steps_in(each)
    elif isinstance(value, dict) and "step" in value:
        yield value["step"]


def decode(value: Any, values: Values, device: torch.device) -> Any:
    if isinstance(value, list):
        return [decode(each, values, device) for each in value]
    if not isinstance(value, dict):
        return value
    if "step" in value:
        return values[value["step"]]
    if "device" in value:
        return device if value["device"] == device.type else torch.device(value["device"])
    return getattr(torch, value["torch"])


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW else value


def within(index: Tensor, size: int) -> Tensor:
    """Counted from the start, and moved into the table if it is outside."""
    return torch.where(index < 0, index + size, index).clamp(0, size - 1)


def _scattered(shape: list[int], indices: list[Tensor], values: Tensor) -> Tensor:
    """torch's own operator for this also sums over whatever it is mapped over."""
    if not indices:
        return values
    return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True)


class Program:
    def __init__(self, description: str) -> None:
        parts = json.loads(description)
        self.kept: int = parts["kept"]
        self.score: int = parts["score"]
        self.score_gradient: int | None = parts.get("score_gradient")
        self.gradients: list[int | None] = parts.get("gradients", [])
        """One for each of `score_mod`'s captures."""
        self.steps: list[Step] = []
        special = {"constant": torch.tensor, SCATTER: _scattered, **dict.fromkeys(_INPUTS)}
        for name, args, kwargs, rank in parts["steps"]:
            operands = tuple(dict.fromkeys(steps_in([args, list(kwargs.values())])))
            varies = _INPUTS.get(name, frozenset()).union(*(self[i].varies for i in operands))
            function = special[name] if name in special else function_named(name)
            self.steps.append(Step(name, args, kwargs, rank, function, operands, varies))

    def __getitem__(self, number: int) -> Step:
        return self.steps[number]

    def needed_for(
        self, results: Iterable[int], look_into: Callable[[Step], bool] = lambda _: True
    ) -> list[int]:
        """In an order in which they can run."""
        needed = set(results)
        for number in reversed(range(len(self.steps))):
            if number in needed and look_into(self[number]):
                needed.update(self[number].operands)
        return sorted(needed)

    def spread(self, number: int, values: Values, device: torch.device, rank: int = 0) -> Any:
        """A step's result as one that varies, and that broadcasts to `rank` more dimensions.

        Left with no dimensions, a tensor would have less say in the dtype than it had when traced.
        """
        value, step = _widened(values[number]), self[number]
        if step.rank is None:
            return value
        if not step.varies:
            value = value.to(device)[(None,) * TILE_DIMS]
        if step.rank < rank:
            value = value[(slice(None),) * TILE_DIMS + (None,) * (rank - step.rank)]
        return value

    def run(self, numbers: Iterable[int], values: Values, device: torch.device) -> None:
        """Adds the results that `values` lacks."""
        for number in numbers:
            if number not in values:
                values[number] = self._result(self[number], values, device)

    def moves_indices(self, step: Step) -> bool:
        """Into its table, since a table of distances need not reach past the mask's window."""
        return step.per_score and self._is_lookup(step)

    def out_of_range(self, numbers: Iterable[int], values: Values) -> Iterator[Tensor]:
        """Where these steps had to move an index."""
        for step in filter(self.moves_indices, map(self.__getitem__, numbers)):
            table, *indices = steps_in(step.args)
            for number, size in zip(indices, values[table].shape, strict=False):
                index = self.spread(number, values, values[table].device)
                yield (index < -size) | (index >= size)

    def call(self, step: Step, operands: Values, device: torch.device) -> Any:
        if not (step.name == INDEX or getattr(step.function, "is_view", False)):
            operands = {number: _widened(operands[number]) for number in step.operands}
        kwargs = {key: decode(each, operands, device) for key, each in step.kwargs.items()}
        return step.function(*decode(step.args, operands, device), **kwargs)

    def _result(self, step: Step, values: Values, device: torch.device) -> Any:
        if not step.varies or step.function is operator.getitem:
            return self.call(step, values, device)
        if self._is_lookup(step):
            return self._look_up(step, values, device)
        tags = getattr(step.function, "tags", ())
        if step.rank is not None and (
            torch.Tag.pointwise in tags or step.operator in _ALSO_POINTWISE
        ):
            operands = {i: self.spread(i, values, device, step.rank) for i in step.operands}
            return self.call(step, operands, device)
        return self._map(step, values, device)

    def _is_lookup(self, step: Step) -> bool:
        if step.name != INDEX or self[step.args[0]["step"]].varies:
            return False
        return all(each and self[each["step"]].rank == 0 for each in step.args[1])

    def _look_up(self, step: Step, values: Values, device: torch.device) -> Any:
        table, *numbers = steps_in(step.args)
        indices = [self.spread(number, values, device) for number in numbers]
        if self.moves_indices(step):
            indices = list(map(within, indices, values[table].shape))
        return _widened(step.function(values[table], indices))

    def _map(self, step: Step, values: Values, device: torch.device) -> Any:
        """For any other operator, such as one on a row that was taken from a table."""
        varying = [number for number in step.operands if self[number].varies]
        tile = torch.broadcast_shapes(*(values[number].shape[:TILE_DIMS] for number in varying))

        def on_one_score(*operands: Tensor) -> Any:
            return self.call(step, values | dict(zip(varying, operands, strict=True)), device)

        mapped: Callable[..., Any] = on_one_score
        for _ in range(TILE_DIMS):
            mapped = torch.vmap(mapped)
        return mapped(*(values[i].expand(*tile, *values[i].shape[TILE_DIMS:]) for i in varying))
