"""A finished kernel's source, and the arguments of its launch.

A program may have several rows of arguments, which lets one launch update many tensors. Each group
finds the row that it belongs to. compile/portable_kernel.h gives the order of the arguments.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import CeilDiv

from ._kernel import Kernel
from ._loops import Loops
from ._target import Target, UnsupportedError

_FAULT_WORDS = 3  # The record's pointer, its offset and its stamp


@dataclasses.dataclass(frozen=True)
class Code:
    """All of a kernel that does not depend on its tensors."""

    target: Target
    lines: tuple[str, ...]
    written: tuple[tuple[str, str], ...]
    """The name and the element type of each pointer."""
    read: tuple[tuple[str, str], ...]
    words: tuple[str, ...]
    faults: tuple[tuple[bool, str], ...]

    @property
    def most_rows(self) -> int:
        row = 2 * len(self.written + self.read) + len(self.words)
        return (self.target.argument_words - _FAULT_WORDS * bool(self.faults)) // row

    def source(self, rows: int) -> str:
        tensors = rows * len(self.written + self.read)
        memories = tensors + bool(self.faults)
        first_word = memories + bool(self.faults)
        macros = {
            "T_DTYPE": "DT_FLOAT32",
            "HAS_FLOAT64": self.target.float64,
            "VECTOR_WIDTH": self.target.vector_width,
            "WORD_COUNT": first_word + rows * len(self.words),
            "MEMORIES": "".join(f"MEMORY(memory{number}), " for number in range(memories)),
        }
        if self.faults:
            macros["FAULT(kind)"] = (
                f"fault_site(memory{tensors}, W({tensors}), W({memories}), kind)"
            )
        lines = [
            f"#if TENON_GROUP_SIZE != {self.target.group_size}",
            "#error This kernel was written for another group size.",
            "#endif",
            *(f"#define {name} {value}".rstrip() for name, value in macros.items()),
            *(f'#include "{name}.cl"' for name in ("dialect", "math", "random", "fused")),
            "KERNEL {",
            *self._arguments(rows, first_word),
            *self.lines,
            "}",
        ]
        return "\n".join(_indented(lines))

    def _arguments(self, rows: int, first_word: int) -> Iterator[str]:
        width = len(self.words)
        yield from ("i64 group = GROUP;", "int row = 0;")
        if rows > 1:
            groups = f"W({first_word + self.words.index('groups')} + row * {width})"
            yield f"for (; group >= {groups}; ++row) group -= {groups};"
        for first, pointers in ((0, self.written), (rows * len(self.written), self.read)):
            for slot, (name, element) in enumerate(pointers, first):
                # To index an array of the pointers, every item of a GPU would write it to memory.
                *others, last = (f"memory{slot + row * len(pointers)}" for row in range(rows))
                memory = (
                    "".join(f"row == {row} ? {each} : " for row, each in enumerate(others)) + last
                )
                kind = f"TENON_GLOBAL {element}*"
                yield f"{kind} const {name} = ({kind})(({memory}) + W({slot} + row * {len(pointers)}));"
        for slot, name in enumerate(self.words, first_word):
            yield f"const i64 {name} = W({slot} + row * {width});"


@dataclasses.dataclass(frozen=True)
class Row:
    """The arguments for a kernel's code, as Python in Inductor's wrapper."""

    groups: str
    written: tuple[str, ...]
    read: tuple[str, ...]
    words: tuple[str, ...]


def _indented(lines: Iterable[str]) -> Iterator[str]:
    depth = 0
    for line in lines:
        depth -= line == "}"
        yield "  " * depth + line
        depth += line.endswith("{")


def finish(kernel: Kernel, loops: Loops) -> tuple[Code, Row]:
    python = V.graph.wrapper_code.codegen_python_sizevar
    groups = python(CeilDiv(kernel.results, loops.chunk))
    # With `results` as a word, an elementwise kernel serves dense tensors of any shape.
    words = {"groups": groups, "results": python(kernel.results)}
    constants = []
    for name, size in (("terms", kernel.terms), ("chunk", loops.chunk)):
        if isinstance(size, sympy.Integer):
            constants.append(f"const i64 {name} = {size};")
        else:
            words[name] = python(size)
    words |= {name: given for given, name in kernel.words.items()}
    stored = {store.buffer for section in kernel.sections for store in section.stores}
    written = [buffer for buffer in kernel.pointers if buffer in stored]
    read = [buffer for buffer in kernel.pointers if buffer in kernel.loaded - stored]

    def pointers(buffers: Sequence[str]) -> tuple[tuple[str, str], ...]:
        described = (kernel.pointers[buffer] for buffer in buffers)
        return tuple((name, kernel.target.element_of(dtype)) for name, dtype in described)

    body = list(loops.write())
    lines = (*constants, *kernel.declarations, *body)
    code = Code(
        kernel.target, lines, pointers(written), pointers(read), tuple(words), tuple(kernel.faults)
    )
    if code.most_rows < 1:
        raise UnsupportedError("it has more arguments than the device takes")
    return code, Row(groups, tuple(written), tuple(read), tuple(words.values()))


def call(name: str, device: int, rows: Sequence[Row], count: int) -> str:
    """A line that launches a program of `count` rows. Those that are left over get no groups."""
    padded = [*rows, *[rows[0]] * (count - len(rows))]
    lists = (
        ", ".join(item for row in padded for item in getattr(row, field))
        for field in ("written", "read", "words")
    )
    groups = " + ".join(row.groups for row in rows)
    return "{}({}, {}, [{}], [{}], [{}])".format(name, device, groups, *lists)
