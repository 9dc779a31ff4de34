"""Inductor's elementwise operations, as expressions of the dialect.

The operands have one dtype, and the result is converted to it. An operation that is not here stays
an operator.
"""

import torch

from ._target import UnsupportedError

_ANY = {
    "identity": "{0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "relu": "{0} < 0 ? 0 : {0}",
    "sign": "({0} > 0) - ({0} < 0)",
}

_LIBRARY = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log log10 "
    "log1p log2 sin sinh sqrt tan trunc"
)
_FLOATS = {
    **_ANY,
    **{name: name + "({0})" for name in _LIBRARY.split()},
    **{name: name + "({0}, {1})" for name in ("atan2", "copysign", "hypot", "nextafter", "pow")},
    **dict.fromkeys(("mul", "mul_rn"), "{0} * {1}"),
    **dict.fromkeys(("truediv", "div_rn", "int_truediv"), "{0} / {1}"),
    **dict.fromkeys(("fmod", "mod"), "fmod({0}, {1})"),
    "abs": "fabs({0})",
    "add": "{0} + {1}",
    "fmaximum": "fmax({0}, {1})",
    "fma": "fma({0}, {1}, {2})",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "remainder": "fmod({0}, {1}) + (fmod({0}, {1}) != 0 && ({0} < 0) != ({1} < 0) ? {1} : -0.0f)",
    "round": "rint({0})",
    "rsqrt": "1 / sqrt({0})",
    "sigmoid": "1 / (1 + exp(-{0}))",
    "square": "{0} * {0}",
    "sub": "{0} - {1}",
    "tanh": "fabs({0}) > 19.062 ? copysign(1.0, {0}) : tanh({0})",
    "truncdiv": "trunc({0} / {1})",
}
_FLOAT32 = {
    **_FLOATS,
    "erf": "error_function({0})",
    "exp": "exponential({0})",
    "floordiv": "floor_divide({0}, {1})",
    "sigmoid": "sigmoid({0})",
    "tanh": "fused_tanh({0})",
}

DIVISIONS = {
    "floordiv": "floored_quotient({0}, {1})",
    "fmod": "whole_rest({0}, {1})",
    "mod": "whole_rest({0}, {1})",
    "remainder": "floored_rest({0}, {1})",
    "truncdiv": "whole_quotient({0}, {1})",
}
# torch's integers wrap, and C promises that only of unsigned ones.
_INTEGERS = {
    **_ANY,
    **DIVISIONS,
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), "{0}"),
    **dict.fromkeys(("bitwise_and", "and_"), "{0} & {1}"),
    **dict.fromkeys(("bitwise_or", "or_"), "{0} | {1}"),
    **dict.fromkeys(("bitwise_xor", "xor"), "{0} ^ {1}"),
    **dict.fromkeys(("bitwise_left_shift", "lshift"), "(u64){1} > 63 ? 0 : (u64){0} << {1}"),
    **dict.fromkeys(("bitwise_right_shift", "rshift"), "(i64){0} >> ((u64){1} > 63 ? 63 : {1})"),
    "abs": "{0} < 0 ? 0 - (u64){0} : {0}",
    "add": "(u64){0} + {1}",
    "bitwise_not": "~{0}",
    "fma": "(u64){0} * {1} + {2}",
    "mul": "(u64){0} * {1}",
    "neg": "0 - (u64){0}",
    "square": "(u64){0} * {0}",
    "sub": "(u64){0} - {1}",
}
_BOOLS = {**_INTEGERS, "bitwise_not": "!{0}"}

# These give a bool.
PREDICATES = {
    "eq": "{0} == {1}",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "isinf": "fabs({0}) == INF",
    "isnan": "{0} != {0}",
    "le": "{0} <= {1}",
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_not": "{0} == 0",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_xor": "({0} != 0) != ({1} != 0)",
    "lt": "{0} < {1}",
    "ne": "{0} != {1}",
    "signbit": "signbit({0}) != 0",
}
# These take whole operands as floats.
OF_FLOATS = (_FLOATS.keys() - _INTEGERS.keys() - {"pow"}) | {"isinf", "signbit"}


def formula(name: str, dtype: torch.dtype) -> str:
    tables = {torch.float32: _FLOAT32, torch.float64: _FLOATS, torch.bool: _BOOLS}
    found = PREDICATES.get(name) or tables.get(dtype, _INTEGERS).get(name)
    if found is None:
        raise UnsupportedError(f"it has {name} of {dtype}", name)
    return found
