"""The work on a tile of scores between its matrix products: the user's functions, and softmax."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._captured_gradients import CapturedGradients
from ._description import PLACES
from ._fusion import Fused
from ._program import Program, Step, Values
from ._tiles import Strip, Tile


def _runs_in_tiles(step: Step) -> bool:
    # Code can be compiled for any integer, but not for any float that is computed from one.
    return step.per_score or step.is_arithmetic_on_numbers


class Stage(abc.ABC):
    """The work on a tile in one direction, for one description."""

    def __init__(self, program: Program, results: Sequence[int], also: Sequence[int] = ()) -> None:
        self.program = program
        self._of_mask = program.needed_for([program.kept], _runs_in_tiles)
        self._of_score = program.needed_for([program.score], _runs_in_tiles)
        self._of_results = program.needed_for(results, _runs_in_tiles)
        steps = sorted({*self._of_mask, *self._of_score, *self._of_results})
        self.inputs = [number for number in steps if not _runs_in_tiles(program[number])]
        """The steps that run once for a call, and whose results the tiles need."""
        numbers = [number for number in steps if program[number].is_arithmetic_on_numbers]
        self.once = program.needed_for([*self.inputs, *numbers, *also])
        self._named = {step.name: number for number, step in enumerate(program.steps)}
        self.fused = Fused(self.run)

    @abc.abstractmethod
    def run(self, *arguments: Any) -> Sequence[Tensor]: ...

    def _modify(
        self, scores: Tensor, in_full_block: Tensor | None, inputs: Sequence[Any]
    ) -> tuple[Tensor, Tensor | None, Values]:
        """Returns the new scores, which of them the mask keeps, and the steps' results so far."""
        program, device, kept = self.program, scores.device, None
        values = dict(zip(self.inputs, inputs, strict=True)) | {self._named["score"]: scores}
        if in_full_block is not None:
            program.run(self._of_mask, values, device)
            kept = in_full_block | program.spread(program.kept, values, device).bool()
        program.run(self._of_score, values, device, kept)
        modified = program.spread(program.score, values, device).to(scores.dtype)
        if kept is not None:
            modified = torch.where(kept, modified, -math.inf)
        return modified.expand_as(scores), kept, values


def _zero_if_masked(peak: Tensor) -> Tensor:
    """So that the weights of a row with no score left are 0, and not NaN."""
    return torch.where(peak == -math.inf, 0, peak)


class Forward(Stage):
    def __init__(self, description: str) -> None:
        super().__init__(Program(description), ())

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        """Takes and returns each row's largest score so far, and its sum of weights.

        Also returns the tile's weights, and the factor that brings earlier ones to their scale.
        """
        scores, earlier_peak, total, in_full_block, *inputs = arguments
        scores, _, _ = self._modify(scores, in_full_block, inputs)
        peak = torch.maximum(earlier_peak, scores.amax(-1, keepdim=True))
        base = _zero_if_masked(peak)
        weights, factor = (scores - base).exp(), (earlier_peak - base).exp()
        return peak, total * factor + weights.sum(-1, keepdim=True), weights, factor


class Backward(Stage):
    def __init__(self, description: str) -> None:
        program = Program(description)
        self.captured = CapturedGradients(program)
        results = self.captured.needs_in_tiles()
        results += [] if program.score_gradient is None else [program.score_gradient]
        super().__init__(program, results, self.captured.needs_at_the_end())

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        """Returns the weights, the scores' gradient, and the tile's part of the captured ones."""
        scores, weight_gradient, logsumexp, mean_gradient, in_full_block, *inputs = arguments
        program, device = self.program, scores.device
        modified, kept, values = self._modify(scores, in_full_block, inputs)
        # In a row of scores like -1e9, the rounding of the logsumexp could make a weight infinite.
        weights = (modified - _zero_if_masked(logsumexp)).clamp(max=0).exp()
        values[self._named["gradient"]] = weights * (weight_gradient - mean_gradient)
        program.run(self._of_results, values, device, kept)
        if program.score_gradient is None:
            gradient = torch.zeros_like(scores)
        else:
            gradient = program.spread(program.score_gradient, values, device).to(scores.dtype)
        # Where the mask has dropped a score, its function may have no derivative.
        gradient = gradient if kept is None else torch.where(kept, gradient, 0)
        return weights, gradient.expand_as(scores), *self.captured.of_tile(values, kept, scores)


# Each keeps its compiled code.
forward, backward = functools.lru_cache(256)(Forward), functools.lru_cache(256)(Backward)


class Call:
    """A stage, with what the functions capture in one call of `flex_attention`."""

    def __init__(
        self,
        stage: Stage,
        captures: dict[str, Sequence[Any]],
        sizes: Sequence[int],
        device: torch.device,
        *,
        fuse: bool,
    ) -> None:
        self._stage, self._fuse = stage, fuse
        self._code: dict[torch.Size, Callable[..., Sequence[Tensor]]] = {}
        self.values: Values = {}
        for number in stage.once:
            step = stage.program[number]
            if step.name in captures:
                self.values[number] = captures[step.name][step.args[0]]
            elif step.name in PLACES:
                shape = [size if dim in step.varies else 1 for dim, size in enumerate(sizes)]
                self.values[number] = torch.arange(math.prod(shape), device=device).view(shape)
        stage.program.run(stage.once, self.values, device)

    def _part(self, number: int, strip: Strip, tile: Tile) -> Any:
        value, varies = self.values[number], self._stage.program[number].varies
        if not varies:
            return value
        for dim in varies:
            part = (*strip.queries, tile.keys)[dim]
            if isinstance(part, Tensor):
                value = value.index_select(dim, part)
            else:
                value = value.narrow(dim, part.start, part.stop - part.start)
        return value.contiguous()

    def __call__(self, strip: Strip, tile: Tile, *tensors: Tensor) -> Sequence[Tensor]:
        """`tensors` are the stage's first arguments, starting with the scores."""
        stage, shape = self._stage, tensors[0].shape
        inputs = [self._part(number, strip, tile) for number in stage.inputs]
        if not self._fuse:
            return stage.run(*tensors, tile.in_full_block if tile.masked else None, *inputs)
        arguments = [*(each.contiguous() for each in tensors), tile.in_full_block, *inputs]
        if shape not in self._code:
            tiled = [True] * (len(tensors) + 1)
            tiled += [bool(stage.program[number].varies) for number in stage.inputs]
            self._code[shape] = stage.fused.code_for(arguments, tiled)
        return self._code[shape](*arguments)
