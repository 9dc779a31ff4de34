"""The work on a tile of scores between its matrix products: the user's functions, and softmax."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._captured_gradients import CapturedGradients
from ._description import PLACES
from ._fusion import Code, Fused
from ._program import Program, Step, Values
from ._tiles import Strip, Tile


def _runs_in_tiles(step: Step) -> bool:
    # Code can be compiled for any integer, but not for any float that is computed from one.
    return step.per_score or step.is_arithmetic_on_numbers


class _Stage(abc.ABC):
    """A function of a tile, which runs the steps that lead to `results`."""

    def __init__(self, program: Program, results: Sequence[int]) -> None:
        self.program = program
        self._steps = program.needed_for(results, _runs_in_tiles)
        self.inputs = [number for number in self._steps if not _runs_in_tiles(program[number])]
        """The steps that run once for a call, and whose results `run` takes last."""
        numbers = [number for number in self._steps if program[number].is_arithmetic_on_numbers]
        self.needs = [*self.inputs, *numbers]
        self.checks_indices = any(program.moves_indices(program[each]) for each in self._steps)
        self.fused = Fused(self.run)

    @abc.abstractmethod
    def run(self, *arguments: Any) -> Sequence[Tensor]: ...

    def _bad_indices(self, values: Values, kept: Tensor | None) -> list[Tensor]:
        """The last result, if `checks_indices`: 1 for a row with a kept one that is out of range.

        Inductor's own check would end the process, when its C++ runs on several threads.
        """
        if not self.checks_indices:
            return []
        bad = functools.reduce(torch.logical_or, self.program.out_of_range(self._steps, values))
        return [(bad if kept is None else bad & kept).float().amax(-1)]


class _Mask(_Stage):
    """It is apart from the softmax, where Inductor would compute it again for each head.

    Masks are stored as floats: Inductor's C++ reads and writes booleans several times as slowly.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program, [program.kept])

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        in_full_block, *inputs = arguments
        values, device = dict(zip(self.inputs, inputs, strict=True)), in_full_block.device
        self.program.run(self._steps, values, device)
        kept = self.program.spread(self.program.kept, values, device).bool()
        return torch.where(kept, 1, in_full_block), *self._bad_indices(values, in_full_block == 0)


class Softmax(_Stage):
    def __init__(self, program: Program, results: Sequence[int] = ()) -> None:
        super().__init__(program, [program.score, *results])
        self.mask = _Mask(program)
        self._of_score = program.needed_for([program.score], _runs_in_tiles)
        self._named = {step.name: number for number, step in enumerate(program.steps)}

    def _modify(
        self, scores: Tensor, mask: Tensor | None, inputs: Sequence[Any]
    ) -> tuple[Tensor, Tensor | None, Values]:
        """Returns the new scores, which of them are kept, and the results of the steps so far."""
        program, device, kept = self.program, scores.device, None if mask is None else mask != 0
        values = dict(zip(self.inputs, inputs, strict=True)) | {self._named["score"]: scores}
        program.run(self._of_score, values, device)
        modified = program.spread(program.score, values, device).to(scores.dtype)
        if kept is not None:
            modified = torch.where(kept, modified, -math.inf)
        return modified.expand_as(scores), kept, values


def _zero_if_masked(peak: Tensor) -> Tensor:
    """So that the weights of a row with no score left are 0, and not NaN."""
    return torch.where(peak == -math.inf, 0, peak)


class _Forward(Softmax):
    def run(self, *arguments: Any) -> Sequence[Tensor]:
        """Takes and returns each row's largest score so far, and its sum of weights.

        Also returns the tile's weights, and the factor that brings earlier ones to their scale.
        """
        scores, earlier_peak, total, mask, *inputs = arguments
        scores, kept, values = self._modify(scores, mask, inputs)
        peak = torch.maximum(earlier_peak, scores.amax(-1, keepdim=True))
        base = _zero_if_masked(peak)
        weights, factor = (scores - base).exp(), (earlier_peak - base).exp()
        total = total * factor + weights.sum(-1, keepdim=True)
        return peak, total, weights, factor, *self._bad_indices(values, kept)


class _Backward(Softmax):
    def __init__(self, program: Program) -> None:
        self.captured = CapturedGradients(program)
        results = self.captured.needs_in_tiles()
        results += [] if program.score_gradient is None else [program.score_gradient]
        super().__init__(program, results)
        self.needs += self.captured.needs_at_the_end()
        self.checks_indices = False  # The forward pass has.

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        """Returns the weights, the scores' gradient, and the tile's part of the captured ones."""
        scores, weight_gradient, logsumexp, mean_gradient, mask, *inputs = arguments
        program, device = self.program, scores.device
        modified, kept, values = self._modify(scores, mask, inputs)
        # In a row of scores like -1e9, the rounding of the logsumexp could make a weight infinite.
        weights = (modified - _zero_if_masked(logsumexp)).clamp(max=0).exp()
        values[self._named["gradient"]] = weights * (weight_gradient - mean_gradient)
        program.run(self._steps, values, device)
        if program.score_gradient is None:
            gradient = torch.zeros_like(scores)
        else:
            gradient = program.spread(program.score_gradient, values, device).to(scores.dtype)
        # Where the mask has dropped a score, its function may have no derivative.
        gradient = gradient if kept is None else torch.where(kept, gradient, 0)
        return weights, gradient.expand_as(scores), *self.captured.of_tile(values, kept, scores)


# A stage keeps its compiled code.
@functools.lru_cache(256)
def forward(description: str) -> _Forward:
    return _Forward(Program(description))


@functools.lru_cache(256)
def backward(description: str) -> _Backward:
    return _Backward(Program(description))


class Call:
    """One direction's softmax, with what the functions capture in one call of `flex_attention`."""

    def __init__(
        self,
        softmax: Softmax,
        captures: dict[str, Sequence[Any]],
        sizes: Sequence[int],
        device: torch.device,
        *,
        fuse: bool,
    ) -> None:
        self._softmax, self._fuse, program = softmax, fuse, softmax.program
        self._code: dict[tuple[_Stage, torch.Size], Code] = {}
        self._bad: Tensor | None = None
        self.values: Values = {}
        """The results of the steps that run once."""
        once = program.needed_for([*softmax.needs, *softmax.mask.needs])
        for number in once:
            step = program[number]
            if step.name in captures:
                self.values[number] = captures[step.name][step.args[0]]
            elif step.name in PLACES:
                shape = [size if dim in step.varies else 1 for dim, size in enumerate(sizes)]
                self.values[number] = torch.arange(math.prod(shape), device=device).view(shape)
        program.run(once, self.values, device)

    def _part(self, number: int, places: Sequence[slice | Tensor]) -> Any:
        value, varies = self.values[number], self._softmax.program[number].varies
        for dim in varies:
            if isinstance(part := places[dim], Tensor):
                value = value.index_select(dim, part)
            else:
                value = value.narrow(dim, part.start, part.stop - part.start)
        return value.contiguous() if varies else value

    def _run(
        self, stage: _Stage, places: Sequence[Any], shape: torch.Size, tensors: Sequence[Any]
    ) -> Sequence[Tensor]:
        arguments = [*tensors, *(self._part(number, places) for number in stage.inputs)]
        if self._fuse and (stage, shape) not in self._code:
            tiled = [True] * len(tensors) + [bool(stage.program[i].varies) for i in stage.inputs]
            self._code[stage, shape] = stage.fused.code_for(arguments, tiled)
        results = list(self._code.get((stage, shape), stage.run)(*arguments))
        if stage.checks_indices:
            bad = results.pop().amax()
            self._bad = bad if self._bad is None else self._bad + bad
        return results

    def require_good_indices(self) -> None:
        if self._bad is not None and self._bad.item():
            raise IndexError(
                "flex_attention: an index in score_mod or mask_mod is out of range for the tensor "
                "that it indexes, at a score that is not masked."
            )

    def __call__(self, strip: Strip, tile: Tile, *tensors: Tensor) -> Sequence[Tensor]:
        """`tensors` are the softmax's first arguments, starting with the scores."""
        places, shape, mask = (*strip.queries, tile.keys), tensors[0].shape, None
        # Fused, a tile with no mask would need code of its own.
        if tile.masked or self._fuse:
            [mask] = self._run(self._softmax.mask, places, shape, [tile.in_full_block])
        return self._run(self._softmax, places, shape, [*(t.contiguous() for t in tensors), mask])
