"""One kernel while it is being written: its arguments, and its statements by section.

A kernel has `results` values of the index `x`. If it reduces, each has `terms` values of `r`. Its
sections run in order, and either once for each `x` or in a loop over `r`.

Where one item has a core to itself, it takes a *run* of neighbouring values of one index at a time.
A section's head runs once for the run, and its body for each `j` in it. A run ends wherever a
quotient in an index would change, so the body is left with plain steps through memory, which the
driver's compiler can turn into vector instructions.
"""

import dataclasses
from collections.abc import Iterable

import sympy
import torch

from ._reducers import Reducer
from ._target import Target

X = sympy.Symbol("x", integer=True, nonnegative=True)
R = sympy.Symbol("r", integer=True, nonnegative=True)

# Whether it is an index out of range, and its message
Fault = tuple[bool, str]


@dataclasses.dataclass(frozen=True)
class Value:
    text: str
    dtype: torch.dtype
    inner: bool = False
    """Whether it varies within a run."""


@dataclasses.dataclass(frozen=True)
class Store:
    buffer: str
    pointer: str
    index: Value
    value: Value
    guard: Value | None

    @property
    def line(self) -> str:
        condition = f"if ({self.guard.text}) " if self.guard else ""
        return f"{condition}{self.pointer}[{self.index.text}] = {self.value.text};"


@dataclasses.dataclass(frozen=True)
class Accumulator:
    reducer: Reducer
    term: tuple[Value, ...]
    """The state of a single term."""
    partial: tuple[str, ...]
    """The names of its state for one span of the terms, for the latest spans, and for all."""
    recent: tuple[str, ...]
    total: tuple[str, ...]


@dataclasses.dataclass
class Section:
    in_loop: bool
    runs_along: sympy.Symbol | None
    head: list[str] = dataclasses.field(default_factory=list)
    body: list[str] = dataclasses.field(default_factory=list)
    stores: list[Store] = dataclasses.field(default_factory=list)
    accumulators: list[Accumulator] = dataclasses.field(default_factory=list)
    known: dict[tuple[str, torch.dtype], Value] = dataclasses.field(default_factory=dict)

    def add(self, line: str, inner: bool) -> None:
        lines = self.body if inner else self.head
        if line not in lines:
            lines.append(line)


class Kernel:
    def __init__(self, target: Target, results: sympy.Expr, terms: sympy.Expr) -> None:
        self.target, self.results, self.terms = target, results, terms
        self.sections: list[Section] = []
        self.shared: list[str] = []
        # By Inductor's name for each buffer, its pointer and its dtype.
        self.pointers: dict[str, tuple[str, torch.dtype]] = {}
        self.loaded: set[str] = set()
        # By the Python that computes each word, its name.
        self.words: dict[str, str] = {}
        self.faults: list[Fault] = []
        self._variables = 0

    @property
    def section(self) -> Section:
        return self.sections[-1]

    def name(self, prefix: str) -> str:
        self._variables += 1
        return f"{prefix}{self._variables}"

    def assign(self, text: str, dtype: torch.dtype, operands: Iterable[Value]) -> Value:
        """A variable that holds an expression of the operands."""
        section = self.section
        if (text, dtype) not in section.known:
            value = Value(self.name("v"), dtype, any(each.inner for each in operands))
            line = f"const {self.target.type_of(dtype)} {value.text} = {text};"
            (section.body if value.inner else section.head).append(line)
            section.known[text, dtype] = value
        return section.known[text, dtype]

    def pointer(self, buffer: str, dtype: torch.dtype) -> str:
        return self.pointers.setdefault(buffer, (f"p{len(self.pointers)}", dtype))[0]

    def word(self, python: str) -> str:
        return self.words.setdefault(python, f"w{len(self.words)}")

    def report(self, wrong: Value, message: str, *numbers: Value) -> None:
        """With numbers, the fault is an index out of range."""
        fault = (bool(numbers), message if numbers else message.replace("{}", "{ }"))
        if fault not in self.faults:
            self.faults.append(fault)
        given = ", ".join(each.text for each in numbers) or "0, 0"
        line = f"if ({wrong.text}) report(FAULT({self.faults.index(fault)}), {given});"
        self.section.add(line, any(each.inner for each in (wrong, *numbers)))
