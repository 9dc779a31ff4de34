"""Turns a user's kernel into a program of the compile extension.

A program takes untyped memories and a struct of words. OpenCL allows shared arrays only in the
kernel itself, so the user's function cannot be called from one. Its heading is replaced instead,
by one that declares each parameter as a variable. compile/portable_kernel.h gives their order.
"""

import dataclasses
import functools
import re
from pathlib import Path

import torch

# The dtypes of the tensors that a pointer to each takes.
_TYPES = {
    "float": (torch.float32,),
    "double": (torch.float64,),
    "tenon_float16": (torch.float16,),
    "tenon_bfloat16": (torch.bfloat16,),
    "signed char": (torch.int8,),
    "short": (torch.int16,),
    "int": (torch.int32,),
    "long": (torch.int64,),
    "unsigned char": (torch.uint8, torch.bool),
    "unsigned short": (torch.uint16,),
    "unsigned int": (torch.uint32,),
    "unsigned long": (torch.uint64,),
}
# Comments, literals, and the preprocessor's lines.
_NOT_CODE = re.compile(
    r"""//(?:\\\n|[^\n])* | /\*.*?\*/ | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    | ^[ \t]*\#(?:\\\n|/\*.*?\*/|[^\n])*""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_HEADING = re.compile(r"\bTENON_KERNEL\s+void\s+(\w+)\s*\(([^()]*)\)\s*\{", re.ASCII)
_PARAMETER = re.compile(r"([\w\s]+?)(?:\s*(\*)\s*(?:const\s+)?|\s+)([A-Za-z_]\w*)", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """For a pointer, that of its elements."""
    pointer: bool
    const: bool

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return _TYPES[self.type]


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    parameters: tuple[Parameter, ...]
    text: str


def _parameter(kernel: str, declaration: str) -> Parameter:
    found = _PARAMETER.fullmatch(declaration)
    words = found[1].split() if found else []
    kind = " ".join(word for word in words if word not in ("const", "TENON_GLOBAL"))
    if found is None or kind not in _TYPES:
        raise ValueError(
            f"{kernel} has the parameter `{declaration}`. Each must be a named number or pointer "
            f"of one of these types, written out: {', '.join(_TYPES)}."
        )
    if found[2] is None and kind.startswith("tenon_"):
        raise ValueError(f"{kernel} has the parameter `{declaration}`. Make that number a float.")
    return Parameter(found[3], kind, pointer=found[2] is not None, const="const" in words)


def _variable(parameter: Parameter, position: int) -> str:
    kind = "const " * parameter.const + parameter.type
    word = f"tenon_words.at[{position}]"
    if parameter.pointer:
        kind = f"TENON_GLOBAL {kind}*"
        return f"{kind} {parameter.name} = ({kind})(tenon_memory{position} + {word});"
    if parameter.type == "double":
        both = f"tenon_both{position}"
        union = f"union {{ long bits; double value; }} {both} = {{{word}}};"
        return f"{union} {kind} {parameter.name} = {both}.value;"
    value = f"tenon_bits_to_float((unsigned int){word})" if parameter.type == "float" else word
    return f"{kind} {parameter.name} = ({parameter.type}){value};"


def _heading(parameters: tuple[Parameter, ...]) -> str:
    ordered = sorted(parameters, key=lambda each: (not each.pointer, each.pointer and each.const))
    memories = (f"TENON_GLOBAL char* tenon_memory{n}," for n, p in enumerate(ordered) if p.pointer)
    variables = (_variable(each, position) for position, each in enumerate(ordered))
    start = "TENON_KERNEL void tenon_main("
    return " ".join([start, *memories, "const tenon_words_t tenon_words) {", *variables])


@functools.cache
def _prelude() -> str:
    return Path(__file__).with_name("prelude.cl").read_text()


def translate(source: str) -> Program:
    # The core would take such a line for one of its private files.
    source = re.sub(r'(?m)^#include "', '# include "', source)
    code = _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), source)
    headings = list(_HEADING.finditer(code))
    if len(headings) != 1:
        raise ValueError(
            "A kernel's source must define one function as `TENON_KERNEL void name(parameters) "
            f"{{`, but this one has {len(headings)}."
        )
    [heading] = headings
    name, listed = heading[1], heading[2].strip()
    # The heading is replaced, so such a line would be lost, and both sides of an #if be kept.
    hidden = _NOT_CODE.findall(source, heading.start(), heading.end())
    if any(each.lstrip().startswith("#") for each in hidden):
        raise ValueError(
            f"{name} has a preprocessor line in its heading. Write the parameters out."
        )
    declarations = [] if listed in ("", "void") else listed.split(",")
    parameters = tuple(_parameter(name, " ".join(each.split())) for each in declarations)
    if not any(each.pointer and not each.const for each in parameters):
        raise ValueError(f"{name} could give no result: it needs a pointer that is not const.")
    # Every line keeps its number, and the heading's last one its columns.
    last_line = code.count("\n", 0, heading.end()) + 1
    column = heading.end() - code.rfind("\n", 0, heading.end()) - 1
    lines = [
        _prelude(),
        f"typedef struct {{ long at[{len(parameters)}]; }} tenon_words_t;",
        f'#line 1 "{name}"',
        source[: heading.start()] + _heading(parameters),
        f"#line {last_line}",
        " " * column + source[heading.end() :],
    ]
    return Program(name, parameters, "\n".join(lines))
