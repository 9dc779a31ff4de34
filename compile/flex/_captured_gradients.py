"""The gradients of the tensors that `score_mod` captures, such as a learned bias.

torch's function gives the whole gradient that comes from one score: a table of zeros with one entry
set. Here only that entry is made, and tiles add theirs to one table.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ._description import SCATTER
from ._program import TILE_DIMS, Program, Step, Values, decode, steps_in, within

# A sum over the scores may come before these as well as after, like one before a view.
_ADDITIVE = {
    "aten._to_copy",
    "aten._unsafe_view",
    "aten.add",
    "aten.cat",
    "aten.neg",
    "aten.select_backward",
    "aten.select_scatter",
    "aten.slice_backward",
    "aten.slice_scatter",
    "aten.sub",
    "aten.sum",
    "prims.convert_element_type",
}
# And before these, if only the first operand varies.
_SCALING = {"aten.div", "aten.mul", "aten.sigmoid_backward", "aten.tanh_backward"}


@dataclasses.dataclass(frozen=True)
class _Term:
    """The sum over all scores of a step's result, each at the place that `indices` give."""

    value: int
    indices: tuple[int, ...] = ()
    shape: Any = None
    """Of the table, as an argument of a step."""


class CapturedGradients:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._terms: dict[int, _Term] = {}
        self._after_sums: set[int] = set()
        for number in program.gradients:
            if number is not None:
                self._split(number)

    def _commutes_with_sums(self, step: Step) -> bool:
        varying = [number for number in step.operands if self._program[number].varies]
        if step.operator in _SCALING:
            return varying == list(steps_in(step.args[0]))
        return step.operator in _ADDITIVE or getattr(step.function, "is_view", False)

    def _sets_one_entry(self, step: Step) -> bool:
        indices = steps_in(step.args[1]) if step.name == SCATTER else None
        return indices is not None and all(self._program[each].rank == 0 for each in indices)

    def _split(self, number: int) -> None:
        """Finds the terms that a gradient is made from."""
        program, step = self._program, self._program[number]
        if not step.varies:
            self._after_sums.add(number)
        elif self._sets_one_entry(step):
            indices, value = list[int](), number
            while self._sets_one_entry(program[value]):  # As for `bias[head][query]`.
                *more, value = steps_in(program[value].args[1:])
                indices += more
            self._terms[number] = _Term(value, tuple(indices), step.args[0])
        elif step.rank and self._commutes_with_sums(step):
            self._after_sums.add(number)
            for operand in step.operands:
                self._split(operand)
        else:
            self._terms[number] = _Term(number)

    def needs_in_tiles(self) -> list[int]:
        terms = self._terms.values()
        return [i for term in terms for i in (term.value, *term.indices, *steps_in(term.shape))]

    def needs_at_the_end(self) -> list[int]:
        return [number for number in self._after_sums if not self._program[number].varies]

    def of_tile(self, values: Values, kept: Tensor | None, scores: Tensor) -> list[Tensor]:
        """For each term, rows of its flattened table, and what the tile adds to them."""
        program, device, results = self._program, scores.device, []
        for term in self._terms.values():
            value = program.spread(term.value, values, device).to(scores.dtype)
            entry = value.shape[TILE_DIMS:]
            if kept is not None:
                value = torch.where(kept[(..., *(None,) * len(entry))], value, 0)
            value = value.expand(*scores.shape, *entry)
            apart = frozenset[int]().union(*(program[each].varies for each in term.indices))
            if together := [dim for dim in range(TILE_DIMS) if dim not in apart]:
                value = value.sum(together, keepdim=True)
            row = torch.zeros((1,) * TILE_DIMS, dtype=torch.int64, device=device)
            sizes = decode(term.shape, values, device) or ()
            for number, size in zip(term.indices, sizes, strict=False):
                row = row * size + within(program.spread(number, values, device), size)
            results += [row.expand(value.shape[:TILE_DIMS]).contiguous(), value.contiguous()]
        return results

    def add(self, sums: Values, of_tile: list[Tensor], values: Values) -> None:
        parts = zip(self._terms.items(), of_tile[::2], of_tile[1::2], strict=True)
        for (number, term), rows, value in parts:
            entry = value.shape[TILE_DIMS:]
            if number not in sums:
                sums[number] = value.new_zeros(decode(term.shape, values, value.device) or entry)
            table = sums[number].view(math.prod(sums[number].shape[: len(term.indices)]), *entry)
            table.index_add_(0, rows.flatten(), value.flatten(0, TILE_DIMS - 1))

    def finish(self, sums: Values, values: Values, device: torch.device) -> list[Tensor | None]:
        """None stands for zeros."""
        program, values = self._program, values | sums
        if not sums:
            return [None] * len(program.gradients)
        for number in sorted(self._after_sums):
            if program[number].varies:
                values[number] = program.call(program[number], values, device)
        return [None if number is None else values[number] for number in program.gradients]
