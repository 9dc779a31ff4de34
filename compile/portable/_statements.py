"""Turns the nodes that Inductor has fused into the statements of a kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from ._arithmetic import Arithmetic
from ._indexing import Indexing
from ._kernel import Accumulator, Kernel, R, Section, Store, Value, X
from ._loops import Loops
from ._reducers import reducer
from ._target import UnsupportedError, widened

_OUT_OF_RANGE = "index {} is out of bounds for a dimension of size {}"


@dataclasses.dataclass(frozen=True)
class _Total:
    """The result of a reduction, which exists only once its loop has ended."""

    value: Value


def _coordinates(flat: sympy.Expr, sizes: Sequence[sympy.Expr]) -> list[sympy.Expr]:
    coordinates, stride = [], sympy.S.One
    for size in reversed(sizes[1:]):
        coordinates.append(ModularIndexing(flat, stride, size))
        stride *= size
    return [FloorDiv(flat, stride), *reversed(coordinates)] if sizes else []


def _spanning(sizes: Sequence[sympy.Expr], terms: sympy.Expr) -> list[sympy.Expr]:
    """The coordinates of an elementwise node that has an element for each term of each result."""
    same, inner = V.graph.sizevars.statically_known_equals, sympy.S.One
    for dim in reversed(range(len(sizes))):
        outer = FloorDiv(sizes[dim] * inner, terms)
        if same(outer * terms, sizes[dim] * inner) and same(FloorDiv(terms, inner) * inner, terms):
            # This dimension holds the last of the results' and the first of the terms'.
            part = FloorDiv(terms, inner)
            *of_x, high = _coordinates(X, [*sizes[:dim], outer])
            low, *of_r = _coordinates(R, [part, *sizes[dim + 1 :]])
            return [*of_x, low if outer == 1 else high * part + low, *of_r]
        inner *= sizes[dim]
    return _coordinates(X * terms + R, sizes)


def _storage_of(name: str) -> str:
    """Inductor names a buffer anew each time that it is written."""
    real: str = V.graph.scheduler.mutation_real_name.get(name, name)
    return real


class Statements(Arithmetic):
    def __init__(self, kernel: Kernel, loops: Loops, device: torch.device) -> None:
        super().__init__(kernel)
        self._loops, self._device, self._indexing = loops, device, Indexing(kernel)
        # Nodes are fused only if one reads the very element that the other wrote.
        self._written: dict[str, Value] = {}
        self._totals: dict[tuple[str, tuple[Value, ...]], tuple[_Total, ...]] = {}
        self._after_loop: list[tuple[str, sympy.Expr, Value]] = []
        self._in_range: Value | None = None

    def begin_section(self, in_loop: bool) -> None:
        if self.kernel.sections and self.kernel.section.in_loop:
            for store in self.kernel.section.stores:
                self._written.pop(store.buffer, None)
        self.kernel.sections.append(Section(in_loop, self._loops.runs_along(in_loop)))
        self._totals.clear()
        self._begin_element()
        for name, index, total in self._after_loop:
            self.store(name, index, total)
        self._after_loop.clear()

    def _begin_element(self) -> None:
        self.mask = None if self.kernel.section.in_loop else self._loops.live
        self._in_range = None

    def add_node(self, node: SchedulerNode) -> None:
        self._begin_element()
        kept, reduced = node.get_ranges()
        spans = self.kernel.section.in_loop and not node.is_reduction()
        first = _spanning(kept, self.kernel.terms) if spans else _coordinates(X, kept)
        with V.set_ops_handler(self):  # type: ignore[arg-type]
            node._body(first, _coordinates(R, reduced))

    def _require_in_range(self, in_range: Value, index: Value, size: Value) -> None:
        wrong = self.both(self.mask, self.logical_not(in_range))
        # An index that was computed from a wrong one is not the user's.
        self.kernel.report(self.both(self._in_range, wrong), _OUT_OF_RANGE, index, size)
        self._in_range = self.both(self._in_range, self.logical_not(wrong))

    def _host_element(self, buffer: str, index: sympy.Expr, dtype: torch.dtype) -> Value:
        if any(symbol in (X, R) or symbol.name.startswith("tmp") for symbol in index.free_symbols):
            raise UnsupportedError(f"it reads the whole of a tensor that is not on {self._device}")
        offset = V.graph.wrapper_code.codegen_python_sizevar(index)
        python = buffer if index == 0 else f"reinterpret_tensor({buffer}, (), (), {offset})"
        return self.from_bits(Value(self.kernel.word(python), torch.int64), dtype)

    # ---- What follows has the names and parameters of Inductor's OpsHandler.

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        return self.convert(self._indexing.value(expr), widened(dtype))

    value_expr = index_expr

    def indirect_indexing(
        self, x: Value, size: sympy.Expr, check: bool = True, wrap_neg: bool = True
    ) -> sympy.Symbol:
        given, length = self.convert(x, torch.int64), self._indexing.value(size)
        index = self.apply(
            "{0} < 0 ? {0} + {1} : {0}" if wrap_neg else "{0}", torch.int64, given, length
        )
        if check:
            self._require_in_range(
                self.apply("(u64){} < (u64){}", torch.bool, index, length), given, length
            )
        return self._indexing.symbol_for(index)

    def check_bounds(self, expr: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        if lower or upper:
            index, length = self._indexing.value(expr), self._indexing.value(size)
            form = " & ".join(["({0} >= 0)"] * lower + ["({0} < {1})"] * upper)
            self._require_in_range(self.apply(form, torch.bool, index, length), index, length)

    def load(self, name: str, index: sympy.Expr) -> Value:
        buffer, dtype = _storage_of(name), V.graph.get_dtype(name)
        if buffer in self._written:
            return self._written[buffer]
        device = V.graph.get_buffer(buffer).get_device()
        if device != self._device:
            if device is None or device.type != "cpu":
                raise UnsupportedError(f"it reads from {device}")
            return self._host_element(buffer, index, dtype)
        self.kernel.loaded.add(buffer)
        form = self.kernel.pointer(buffer, dtype) + ("[{}] != 0" if dtype == torch.bool else "[{}]")
        guard = self.mask if self._in_range is None else self.both(self.mask, self._in_range)
        if guard is None:
            return self.apply(form, dtype, self._indexing.value(index))
        return self.apply("{} ? " + form + " : 0", dtype, guard, self._indexing.value(index))

    def load_seed(self, name: str, offset: int) -> Value:
        return self.load(name, sympy.sympify(offset))

    def store(self, name: str, index: sympy.Expr, value: Value, mode: str | None = None) -> None:
        if mode is not None:
            raise UnsupportedError("it needs atomics")
        buffer, dtype = _storage_of(name), V.graph.get_dtype(name)
        # Later loops and kernels read it rounded, and a maximum must agree with its own terms.
        kept = self.convert(value, dtype)
        pointer, place = self.kernel.pointer(buffer, dtype), self._indexing.value(index)
        # Only a write into an existing tensor can have an index of the user's.
        guard = self._in_range if buffer != name else None
        self.kernel.section.stores.append(Store(buffer, pointer, place, kept, guard))
        self._written[buffer] = kept if self.kernel.section.in_loop else self._loops.keep(kept)

    def reduction(
        self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Any
    ) -> _Total | tuple[_Total, ...]:
        given = value if isinstance(value, tuple | list) else (value,)
        key = reduction_type, tuple(given)
        if key not in self._totals:
            work = torch.bool if reduction_type == "any" else widened(src_dtype)
            self._require_arithmetic(work)
            self._totals[key] = self._accumulate(reduction_type, work, given)
        totals = self._totals[key]
        return totals if reduction_type.startswith("welford") else totals[-1]

    def _accumulate(
        self, kind: str, dtype: torch.dtype, given: Sequence[Value]
    ) -> tuple[_Total, ...]:
        how = reducer(kind, dtype)
        # The rest of the state of a single term
        rest: tuple[Any, ...] = (0, 1) if len(how.dtypes) == 3 else (self._indexing.value(R),)
        parts = [*given, *rest][: len(how.dtypes)]
        term = tuple(self.convert(part, each) for part, each in zip(parts, how.dtypes, strict=True))
        partial, recent, total = (tuple(self.kernel.name(prefix) for _ in term) for prefix in "ams")
        section = self.kernel.section
        section.accumulators.append(Accumulator(how, term, partial, recent, total))
        sums = [self._loops.partial(name) for name in partial]
        section.body.append(how.join(sums, [each.text for each in term]))
        return tuple(
            _Total(self._loops.total(*each)) for each in zip(total, how.dtypes, strict=True)
        )

    def store_reduction(self, name: str, index: sympy.Expr, value: _Total) -> None:
        self._after_loop.append((name, index, value.value))
