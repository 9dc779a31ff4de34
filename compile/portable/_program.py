"""The source and the arguments of one launch, which may run several independent kernels.

Kernels that have the same code, as an optimizer's do for its parameters, share it and differ by a
row of arguments. Each group finds the part and the row that it belongs to.
compile/portable_kernel.h gives the order of the arguments.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import sympy
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import CeilDiv

from ._kernel import Fault, Kernel
from ._loops import Loops
from ._target import Target, UnsupportedError

_FAULT_WORDS = 3  # The record's pointer, its offset and its stamp


@dataclasses.dataclass(frozen=True)
class Code:
    """All of a kernel that does not depend on its tensors."""

    lines: tuple[str, ...]
    shared: tuple[str, ...]
    written: tuple[tuple[str, str], ...]
    """The name and the element type of each pointer."""
    read: tuple[tuple[str, str], ...]
    words: tuple[str, ...]
    """The first is the number of groups."""
    faults: tuple[Fault, ...]

    @property
    def width(self) -> int:
        return 2 * len(self.written + self.read) + len(self.words)


@dataclasses.dataclass(frozen=True)
class Row:
    """The arguments for a kernel's code, as Python in Inductor's wrapper."""

    node: BaseSchedulerNode
    written: tuple[str, ...]
    read: tuple[str, ...]
    words: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Part:
    code: Code
    rows: tuple[Row, ...]

    @property
    def width(self) -> int:
        return self.code.width * len(self.rows)


def _room(target: Target) -> int:
    return target.argument_words - _FAULT_WORDS


def finish(node: BaseSchedulerNode, kernel: Kernel, loops: Loops) -> tuple[Code, Row]:
    python = V.graph.wrapper_code.codegen_python_sizevar
    # With `results` as a word, an elementwise kernel serves dense tensors of any shape.
    sizes = {"groups": CeilDiv(kernel.results, loops.chunk), "results": kernel.results}
    constants = []
    for name, size in (("terms", kernel.terms), ("chunk", loops.chunk)):
        if isinstance(size, sympy.Integer):
            constants.append(f"const i64 {name} = {size};")
        else:
            sizes[name] = size
    words = {name: python(size) for name, size in sizes.items()}
    words |= {name: given for given, name in kernel.words.items()}
    stored = {store.buffer for section in kernel.sections for store in section.stores}
    written = tuple(buffer for buffer in kernel.pointers if buffer in stored)
    read = tuple(buffer for buffer in kernel.pointers if buffer in kernel.loaded - stored)

    def pointers(buffers: Sequence[str]) -> tuple[tuple[str, str], ...]:
        described = (kernel.pointers[buffer] for buffer in buffers)
        return tuple((name, kernel.target.element_of(dtype)) for name, dtype in described)

    code = Code(
        lines=(*constants, *loops.write()),
        shared=tuple(kernel.shared),
        written=pointers(written),
        read=pointers(read),
        words=tuple(words),
        faults=tuple(kernel.faults),
    )
    if code.width > _room(kernel.target):
        raise UnsupportedError("it has more arguments than the device takes")
    return code, Row(node, written, read, tuple(words.values()))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    depth = 0
    for line in lines:
        depth -= line == "}"
        yield "  " * depth + line
        depth += line.endswith("{")


class Program:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._parts: list[_Part] = []

    @classmethod
    def covering(cls, target: Target, kernels: dict[Code, list[Row]]) -> list["Program"]:
        programs: list[Program] = []
        for code, rows in kernels.items():
            count = min(len(rows), _room(target) // code.width)
            # A last part that is filled up with idle rows needs no program of its own.
            idle = dataclasses.replace(rows[-1], words=("0", *rows[-1].words[1:]))
            for first in range(0, len(rows), count):
                part = _Part(code, (*rows[first : first + count], *[idle] * count)[:count])
                program = next((each for each in programs if each._takes(part)), None)
                if program is None:
                    programs.append(program := cls(target))
                program._parts.append(part)
        return programs

    def _takes(self, part: _Part) -> bool:
        parts = (*self._parts, part)
        # A part is a branch, and PoCL for one miscompiles barriers in branches.
        has_barriers = any(each.code.shared for each in parts)
        return not has_barriers and sum(each.width for each in parts) <= _room(self._target)

    @property
    def rows(self) -> list[Row]:
        return [row for part in self._parts for row in part.rows]

    @property
    def faults(self) -> list[Fault]:
        return [fault for part in self._parts for fault in part.code.faults]

    def arguments(self) -> str:
        lists = (
            ", ".join(item for row in self.rows for item in getattr(row, field))
            for field in ("written", "read", "words")
        )
        return "{}, [{}], [{}], [{}]".format(" + ".join(row.words[0] for row in self.rows), *lists)

    def source(self) -> str:
        written = sum(len(row.written) for row in self.rows)
        tensors = written + sum(len(row.read) for row in self.rows)
        memories = tensors + bool(self.faults)
        # Where the next part's arguments of each kind begin
        starts = {"written": 0, "read": written, "words": memories + bool(self.faults), "faults": 0}
        macros = {
            "T_DTYPE": "DT_FLOAT32",
            "HAS_FLOAT64": self._target.float64,
            "VECTOR_WIDTH": self._target.vector_width,
            "WORD_COUNT": starts["words"] + sum(len(row.words) for row in self.rows),
            "MEMORIES": " ".join(f"MEMORY(memory{number})," for number in range(memories)),
        }
        if any("_float8_" in line for part in self._parts for line in part.code.lines):
            macros["USES_FLOAT8"] = 1
        if self.faults:
            record = f"memory{tensors}, W({tensors}), W({memories})"
            macros["FAULT(kind)"] = f"fault_site({record}, faults + kind)"
        lines = [
            f"#if TENON_GROUP_SIZE != {self._target.group_size}",
            "#error This kernel was written for another group size.",
            "#endif",
            *(f"#define {name} {value}" for name, value in macros.items()),
            *(f'#include "{name}.cl"' for name in ("dialect", "math", "random", "fused")),
            "KERNEL {",
            *dict.fromkeys(line for part in self._parts for line in part.code.shared),
            "i64 group = GROUP;",
            "int row;",
        ]
        for part in self._parts:
            lines += _write_part(part, starts, is_last=part is self._parts[-1])
            for kind in starts:
                rows = 1 if kind == "faults" else len(part.rows)
                starts[kind] += rows * len(getattr(part.code, kind))
        return "\n".join(_indented([*lines, "}"]))


def _write_part(part: _Part, starts: dict[str, int], is_last: bool) -> Iterator[str]:
    code, rows = part.code, len(part.rows)
    groups = f"W({starts['words']} + row * {len(code.words)})"
    yield f"for (row = 0; row < {rows - is_last} && group >= {groups}; ++row) group -= {groups};"
    yield "{" if is_last else f"if (row < {rows}) {{"
    for kind in ("written", "read"):
        pointers = getattr(code, kind)
        for slot, (name, element) in enumerate(pointers, starts[kind]):
            # To index an array of the pointers, every item of a GPU would write it to memory.
            *others, last = (f"memory{slot + row * len(pointers)}" for row in range(rows))
            memory = "".join(f"row == {row} ? {each} : " for row, each in enumerate(others)) + last
            pointer, offset = f"TENON_GLOBAL {element}*", f"W({slot} + row * {len(pointers)})"
            yield f"{pointer} const {name} = ({pointer})(({memory}) + {offset});"
    for slot, name in enumerate(code.words[1:], starts["words"] + 1):
        yield f"const i64 {name} = W({slot} + row * {len(code.words)});"
    if code.faults:
        yield f"const int faults = {starts['faults']};"
    yield from (*code.lines, "return;", "}")
