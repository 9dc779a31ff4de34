"""Compiles a function of a tile for all sizes at once, by whichever route the driver has.

This runs inside an operator, so it leaves Dynamo out: the user's settings and limits for
recompiling are about their own code.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ._program import TILE_DIMS

Code = Callable[..., Sequence[Tensor]]

# Inductor lays out its loops for these sizes, and not for those of whichever tile comes first.
_USUAL_TILE = (3, 5, 128, 768)
# Past this many compilations of a function, what they do not serve runs unfused.
_MOST_VERSIONS = 16


@dataclasses.dataclass(frozen=True)
class _Symbol:
    """A place in the list of integers that the code takes first."""

    place: int


@dataclasses.dataclass(frozen=True)
class _TensorForm:
    sizes: tuple[int | _Symbol, ...]
    strides: tuple[int | _Symbol, ...] | None
    """None if it is contiguous."""
    dtype: torch.dtype
    device: torch.device


class _Signature:
    """Splits arguments into the forms that code is compiled for, and the integers that it takes."""

    def __init__(self, arguments: Sequence[Any], tiled: Sequence[bool]) -> None:
        self.integers: list[int] = []
        self._tile: dict[int, int | _Symbol] = {}
        self.forms = tuple(self._form(*each) for each in zip(arguments, tiled, strict=True))

    def _size(self, value: int) -> int | _Symbol:
        if value <= 1:  # torch's symbols cannot stand for these.
            return value
        self.integers.append(value)
        return _Symbol(len(self.integers) - 1)

    def _tile_size(self, dim: int, value: int) -> int | _Symbol:
        if value > 1 and dim not in self._tile:
            self._tile[dim] = self._size(value)
        return self._tile[dim] if value > 1 else value

    def _form(self, value: Any, tiled: bool) -> Any:
        if type(value) is int:
            self.integers.append(value)
            return _Symbol(len(self.integers) - 1)
        if not isinstance(value, Tensor):
            return value
        sizes = tuple(
            self._tile_size(dim, each) if tiled and dim < TILE_DIMS else self._size(each)
            for dim, each in enumerate(value.shape)
        )
        strides = None if value.is_contiguous() else tuple(map(self._size, value.stride()))
        return _TensorForm(sizes, strides, value.dtype, value.device)

    def of_usual_tile(self) -> list[int]:
        usual = {s.place: _USUAL_TILE[d] for d, s in self._tile.items() if isinstance(s, _Symbol)}
        return [usual.get(place, each) for place, each in enumerate(self.integers)]


class _UntraceableError(Exception):
    """Some of `vmap`'s rules need the real sizes. Any other error comes again, unfused."""


class _Version:
    """Code for one form of the arguments, and the integers that it is right for."""

    def __init__(self, function: Code, forms: Sequence[Any], hints: Sequence[int]) -> None:
        from torch._dynamo.source import LocalSource
        from torch._inductor import compile_fx
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        self._shapes = shapes = ShapeEnv(duck_shape=False)
        numbers = {each.place for each in forms if isinstance(each, _Symbol)}
        symbols: list[Any] = []
        for place, hint in enumerate(hints):
            source = LocalSource(f"integer{place}")
            create = shapes.create_unspecified_symbol if place in numbers else shapes.create_symbol
            symbol = create(hint, source, DimDynamic.DYNAMIC)
            symbols.append(shapes.create_symintnode(symbol, hint=hint, source=source))

        def example(form: Any) -> Any:
            if isinstance(form, _Symbol):
                return symbols[form.place]
            if not isinstance(form, _TensorForm):
                return form
            sizes = [example(each) for each in form.sizes]
            if form.strides is None:
                return torch.empty(sizes, dtype=form.dtype, device=form.device)
            strides = [example(each) for each in form.strides]
            return torch.empty_strided(sizes, strides, dtype=form.dtype, device=form.device)

        self._tensors = [i for i, form in enumerate(forms) if isinstance(form, _TensorForm)]

        def on_inputs(*inputs: Any) -> Sequence[Tensor]:
            tensors = dict(zip(self._tensors, inputs[len(symbols) :], strict=True))
            arguments = (tensors[i] if i in tensors else example(f) for i, f in enumerate(forms))
            return [each.contiguous() for each in function(*arguments)]

        mode = FakeTensorMode(shape_env=shapes)
        with mode:
            inputs = [*symbols, *(example(forms[place]) for place in self._tensors)]
        with tracing(TracingContext(mode)):
            try:
                graph = make_fx(on_inputs, tracing_mode="symbolic")(*inputs)
            except RuntimeError as error:
                raise _UntraceableError from error
            self._code: Any = compile_fx.compile_fx(graph, inputs)
        guards = shapes.produce_guards_expression(symbols, ignore_static=False)
        self._guards = guards and compile(guards, "<guards of a tile>", "eval")

    def serves(self, integers: Sequence[int]) -> bool:
        guards: Any = self._guards
        return not guards or bool(self._shapes.evaluate_guards_expression(guards, integers))

    def __call__(self, integers: Sequence[int], *arguments: Any) -> Sequence[Tensor]:
        results: Sequence[Tensor] = self._code(*integers, *(arguments[i] for i in self._tensors))
        return results


class Fused:
    def __init__(self, function: Code) -> None:
        self._function, self._traceable = function, True
        self._versions: list[tuple[Any, _Version]] = []

    def code_for(self, arguments: Sequence[Any], tiled: Sequence[bool]) -> Code:
        """For arguments with these sizes, strides and numbers.

        The first dimensions of those that are `tiled` are the tile's, or 1.
        """
        from torch._dynamo.convert_frame import compile_lock

        signature = _Signature(arguments, tiled)
        key, integers = (signature.forms, torch.get_num_threads()), signature.integers
        while True:
            fitting = [version for each, version in self._versions if each == key]
            for version in fitting:
                if version.serves(integers):
                    return functools.partial(version, integers)
            if len(self._versions) >= _MOST_VERSIONS or not self._traceable:
                why = "has met too many layouts" if self._traceable else "cannot be traced"
                warnings.warn(
                    f"A function of flex_attention {why}, so it runs unfused.", stacklevel=1
                )
                return self._function
            hints = integers if fitting else signature.of_usual_tile()
            try:
                with compile_lock:
                    self._versions.append((key, _Version(self._function, signature.forms, hints)))
            except _UntraceableError:
                self._traceable = False
