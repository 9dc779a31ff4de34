"""The loops around a kernel's sections, in the form that suits the device and the memory's order.

Each form takes `results` and `chunk` as given, and does the chunk of results whose number is
`group`. A reduction's loop is cut into spans, and a very long one into stretches of spans, each
with its own totals. Rounding errors grow with the number of terms that are added in a row.
"""

import abc
from collections.abc import Iterable, Iterator, Sequence

import sympy
import torch
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Max

from ._indexing import hint
from ._kernel import Accumulator, Kernel, R, Section, Store, Value, X

_LONGEST_SUM = 256
# A core needs some microseconds of work to be worth waking.
_SERIAL_ELEMENTS = 16384
# The most elements that an item of a GPU loads at a time
_AHEAD = 8

Lines = Iterator[str]


def _stores(section: Section) -> list[str]:
    return [store.line for store in section.stores]


def _power_of_two(number: int, low: int, high: int) -> int:
    return min(max(1 << (max(number, 1).bit_length() - 1), low), high)


class Loops(abc.ABC):
    live: Value | None = None
    """Whether the item has a result to work on."""

    def __init__(self, kernel: Kernel, chunk: sympy.Expr | int) -> None:
        self.kernel, self.chunk = kernel, sympy.sympify(chunk)

    def runs_along(self, in_loop: bool) -> sympy.Symbol | None:
        return None

    def partial(self, name: str) -> str:
        """The partial total to which the current term is added."""
        return name

    def total(self, name: str, dtype: torch.dtype) -> Value:
        return Value(name, dtype)

    def keep(self, value: Value) -> Value:
        """The same value of the current result, for later sections too."""
        return value

    @abc.abstractmethod
    def write(self) -> Lines: ...

    def _runs(self, section: Section, first: str, last: str, body: Sequence[str] = ()) -> Lines:
        index = section.runs_along
        yield f"for (i64 {index} = {first}, run; {index} < {last}; {index} += run) {{"
        yield f"run = {last} - {index};"
        yield from section.head
        yield "INDEPENDENT for (i64 j = 0; j < run; ++j) {"
        yield from (*body, *section.body, *_stores(section), "}", "}")

    def _in_batches(self, section: Section, index: str, first: str, last: str, step: int) -> Lines:
        """An item of a GPU needs several loads under way, and no compiler moves one past a store.

        So a whole batch is computed before any of it is added up or stored. A place past the end
        repeats the batch's first, and adds nothing.
        """
        # Long code has loads enough, and would take long to compile.
        ahead = _power_of_two(32 * _AHEAD // max(len(section.head), 1), 1, _AHEAD)
        held: dict[Value, Value] = {}

        def later(value: Value) -> Value:
            return held.setdefault(value, Value(f"h{len(held)}[u]", value.dtype))

        inside, uses = f"u * {step} < room", []
        for each in section.accumulators:
            parts = zip(each.term, each.reducer.starts, strict=True)
            term = [f"({inside} ? {later(value).text} : {start})" for value, start in parts]
            uses.append(each.reducer.join(each.partial, term))
        for store in section.stores:
            guard = store.guard and later(store.guard)
            uses.append(
                Store(
                    store.buffer, store.pointer, later(store.index), later(store.value), guard
                ).line
            )
        batch = f"UNROLL for (int u = 0; u < {ahead}; ++u) {{"
        yield f"for (i64 next = {first}; next < {last}; next += {ahead * step}) {{"
        for number, value in enumerate(held):
            yield f"{self.kernel.target.type_of(value.dtype)} h{number}[{ahead}];"
        yield f"const int room = (int)least({last} - next, {ahead * step});"
        yield from (
            batch,
            f"const i64 {index} = next + ({inside} ? u * {step} : 0);",
            *section.head,
        )
        yield from (*(f"{kept.text} = {value.text};" for value, kept in held.items()), "}")
        yield from (batch, *uses, "}", "}")

    def _states(self, section: Section, of: str, shape: str = "") -> Lines:
        """Declares one kind of the accumulators' states, as arrays if there is a shape."""
        for each in section.accumulators:
            how = each.reducer
            for name, dtype, start in zip(getattr(each, of), how.dtypes, how.starts, strict=True):
                kind = self.kernel.target.type_of(dtype)
                if shape:
                    yield f"{kind} {name}[{shape}];"
                    yield f"for (int i = 0; i < {shape}; ++i) {name}[i] = {start};"
                else:
                    yield f"{kind} {name} = {start};"

    @staticmethod
    def _joins(section: Section, to: str, at: str, of: str, by: str) -> Lines:
        """Adds element `by` of each accumulator's state `of` to element `at` of its state `to`."""
        for each in section.accumulators:
            sums, terms = getattr(each, to), getattr(each, of)
            yield each.reducer.join([name + at for name in sums], [name + by for name in terms])

    def _absorb(self, section: Section, to: str, of: str) -> Lines:
        return self._joins(section, to, "", of, "")

    def _in_spans(
        self, section: Section, terms: str, span: int, add: Iterable[str], shape: str = ""
    ) -> Lines:
        """`add` gives the partial totals the terms from `first` to `last`."""
        stretch, known = span * _LONGEST_SUM, self.kernel.terms
        short = isinstance(known, sympy.Integer) and known <= stretch
        yield from self._states(section, "total", shape)
        yield f"for (i64 start = 0; start < {terms}; start += {stretch}) {{"
        yield from () if short else self._states(section, "recent", shape)
        yield f"const i64 stop = least({terms}, start + {stretch});"
        yield f"for (i64 first = start; first < stop; first += {span}) {{"
        yield from (f"const i64 last = least({terms}, first + {span});", *add)
        yield from (*self._absorb(section, "total" if short else "recent", "partial"), "}")
        yield from (*(() if short else self._absorb(section, "total", "recent")), "}")


class Elements(Loops):
    """For a kernel that reduces nothing."""

    def __init__(self, kernel: Kernel) -> None:
        target = kernel.target
        super().__init__(kernel, _SERIAL_ELEMENTS if target.serial else _AHEAD * target.group_size)

    def runs_along(self, in_loop: bool) -> sympy.Symbol | None:
        return X if self.kernel.target.serial else None

    def write(self) -> Lines:
        (section,) = self.kernel.sections
        yield "const i64 end = least(results, (group + 1) * chunk);"
        if self.kernel.target.serial:
            yield from self._runs(section, "group * chunk", "end")
        else:
            step = self.kernel.target.group_size
            yield from self._in_batches(section, "x", "group * chunk + ITEM", "end", step)


class Rows(Loops):
    """A lone item takes one result after another, with a partial total for each lane of vectors."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, Max(FloorDiv(_SERIAL_ELEMENTS, kernel.terms + 16), 1))
        terms = hint(kernel.terms)
        self._lanes = 1 if terms < 16 and kernel.terms.is_Integer else 16 if terms < 256 else 64

    def runs_along(self, in_loop: bool) -> sympy.Symbol | None:
        return R if in_loop else None

    def partial(self, name: str) -> str:
        return f"{name}[lane]"

    def write(self) -> Lines:
        yield "for (i64 x = group * chunk; x < least(results, (group + 1) * chunk); ++x) {"
        for section in self.kernel.sections:
            if not section.in_loop:
                yield from (*section.head, *_stores(section))
            elif section.accumulators:
                span = self._lanes * _LONGEST_SUM
                yield from self._in_spans(section, "terms", span, self._add_span(section))
            else:
                yield from self._runs(section, "0", "terms")
        yield "}"

    def _absorb(self, section: Section, to: str, of: str) -> Lines:
        return self._joins(section, to, "", of, "[0]" if of == "partial" else "")

    def _add_span(self, section: Section) -> Lines:
        lanes = self._lanes
        yield from self._states(section, "partial", str(lanes))
        yield "for (i64 r = first, run; r < last; r += run) {"
        yield from ("run = last - r;", *section.head)
        yield f"for (i64 done = 0; done < run; done += {lanes}) {{"
        yield f"const i64 lanes = least(run - done, {lanes});"
        yield "INDEPENDENT for (i64 lane = 0; lane < lanes; ++lane) {"
        yield from ("const i64 j = done + lane;", *section.body, *_stores(section), "}", "}", "}")
        yield f"UNROLL for (int apart = {lanes // 2}; apart > 0; apart /= 2) {{"
        yield "for (int i = 0; i < apart; ++i) {"
        yield from (*self._joins(section, "partial", "[i]", "partial", "[i + apart]"), "}", "}")


class Columns(Loops):
    """A lone item takes neighbouring results together, since it is they that lie along memory."""

    def __init__(self, kernel: Kernel) -> None:
        share = hint(kernel.results) // max(kernel.target.compute_units, 1)
        super().__init__(kernel, _power_of_two(share, 32, 256))
        self._kept: list[str] = []

    def runs_along(self, in_loop: bool) -> sympy.Symbol | None:
        return X

    def partial(self, name: str) -> str:
        return f"{name}[column]"

    def total(self, name: str, dtype: torch.dtype) -> Value:
        return Value(f"{name}[column]", dtype, inner=True)

    def keep(self, value: Value) -> Value:
        name, kind = self.kernel.name("k"), self.kernel.target.type_of(value.dtype)
        self._kept.append(f"{kind} {name}[{self.chunk}];")
        self.kernel.section.body.append(f"{name}[column] = {value.text};")
        return self.total(name, value.dtype)

    def write(self) -> Lines:
        yield from self._kept
        yield "const i64 begin = group * chunk, end = least(results, begin + chunk);"
        for section in self.kernel.sections:
            across = self._runs(section, "begin", "end", ["const i64 column = x - begin + j;"])
            if not section.in_loop:
                yield from across
                continue
            add = [*self._states(section, "partial", str(self.chunk))]
            add += ("for (i64 r = first; r < last; ++r) {", *across, "}")
            yield from self._in_spans(section, "terms", _LONGEST_SUM, add, str(self.chunk))

    def _absorb(self, section: Section, to: str, of: str) -> Lines:
        yield "for (i64 i = 0; i < end - begin; ++i) {"
        yield from (*self._joins(section, to, "[i]", of, "[i]"), "}")


class Teams(Loops):
    """Some of a group's items share the terms of a result. Neighbours read neighbouring memory."""

    live = Value("live", torch.bool)

    def __init__(self, kernel: Kernel, by_columns: bool) -> None:
        group = kernel.target.group_size
        abreast = _power_of_two(hint(kernel.results), 1, min(group, 32)) if by_columns else 1
        self._team = _power_of_two(hint(kernel.terms) // _AHEAD, 1, group // abreast)
        super().__init__(kernel, group // self._team)
        # From one member of a team to the next
        self._step = group // self._team if by_columns else 1
        self._place = f"ITEM % {self.chunk}" if by_columns else f"ITEM / {self._team}"

    def write(self) -> Lines:
        yield f"const int member = ITEM / {self._step} % {self._team};"
        yield f"const bool live = group * chunk + {self._place} < results;"
        yield f"const i64 x = live ? group * chunk + {self._place} : 0, own = live ? terms : 0;"
        stores = []
        for section in self.kernel.sections:
            if not section.in_loop:
                yield from section.head
                stores += _stores(section)
                continue
            add = [*self._states(section, "partial")]
            add += self._in_batches(section, "r", "first + member", "last", self._team)
            yield from self._in_spans(section, "own", self._team * _LONGEST_SUM, add)
            for each in section.accumulators if self._team > 1 else ():
                yield from self._share(each)
        # Every member has read a result's old value before one writes the new.
        yield from ["BARRIER();"] if self.kernel.shared else []
        yield from ("if (live && member == 0) {", *stores, "}")

    def _share(self, accumulator: Accumulator) -> Lines:
        """Gives every member the team's totals."""
        arrays = []
        for part, dtype in enumerate(accumulator.reducer.dtypes):
            kind = self.kernel.target.type_of(dtype)
            arrays.append(f"shared_{kind}{part}")
            self.kernel.shared.append(f"TENON_SHARED {kind} {arrays[-1]}[GROUP_SIZE];")
        pairs = list(zip(accumulator.total, arrays, strict=True))
        yield from (f"{array}[ITEM] = {name};" for name, array in pairs)
        yield from (f"for (int apart = {self._team // 2}; apart > 0; apart /= 2) {{", "BARRIER();")
        mine, other = (
            [f"{array}[{at}]" for array in arrays]
            for at in ("ITEM", f"ITEM + apart * {self._step}")
        )
        yield from (
            "if (member < apart) {",
            accumulator.reducer.join(mine, other),
            "}",
            "}",
            "BARRIER();",
        )
        yield from (f"{name} = {array}[ITEM - member * {self._step}];" for name, array in pairs)
        yield "BARRIER();"


def _results_lie_along_memory(nodes: Sequence[SchedulerNode]) -> bool:
    votes = 0
    for node in filter(SchedulerNode.is_reduction, nodes):
        kept, reduced = node._body.vars
        for index in node._body.get_read_exprs() if kept and reduced else ():
            last = [kept[-1], reduced[-1]]
            across, along = map(abs, V.graph.sizevars.stride_hints(index, last, [*kept, *reduced]))
            if across and along:
                votes += 1 if across < along else -1
    return votes > 0


def choose(kernel: Kernel, nodes: Sequence[SchedulerNode]) -> Loops:
    if not any(node.is_reduction() for node in nodes):
        return Elements(kernel)
    by_columns = hint(kernel.results) >= 8 and _results_lie_along_memory(nodes)
    if not kernel.target.serial:
        return Teams(kernel, by_columns)
    return Columns(kernel) if by_columns else Rows(kernel)
