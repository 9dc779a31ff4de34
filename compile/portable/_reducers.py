"""Inductor's reductions, each as a state that absorbs another state."""

import dataclasses
from collections.abc import Sequence

import torch
from torch._inductor.ir import Reduction

from ._formulas import formula
from ._target import UnsupportedError, literal

_OPERATIONS = {
    "any": "logical_or",
    "fmax": "fmaximum",
    "max": "maximum",
    "min": "minimum",
    "prod": "mul",
    "sum": "add",
    "xor_sum": "bitwise_xor",
}

# The mean, the sum of squared deviations and the count. A mean that is infinite stays so.
_WELFORD = (
    "{{ const {type} count = {a[2]} + {b[2]}, share = count > 0 ? {b[2]} / count : 0, "
    "delta = {b[0]} - {a[0]}; {a[1]} += {b[1]} + (share > 0 ? delta * share * {a[2]} * delta : 0); "
    "{a[0]} += fabs({a[0]}) == INF ? {b[0]} : share > 0 ? delta * share : 0; {a[2]} = count; }}"
)
# A value and its index. NaN beats all, and the first of equals wins.
_SEARCH = (
    "{{ const bool wins = {a[0]} != {a[0]} ? {b[0]} != {b[0]} && {b[1]} < {a[1]} : "
    "{b[0]} == {a[0]} ? {b[1]} < {a[1]} : !({b[0]} %s {a[0]}); "
    "{a[0]} = wins ? {b[0]} : {a[0]}; {a[1]} = wins ? {b[1]} : {a[1]}; }}"
)


@dataclasses.dataclass(frozen=True)
class Reducer:
    dtypes: tuple[torch.dtype, ...]
    starts: tuple[str, ...]
    _join: str

    def join(self, a: Sequence[str], b: Sequence[str]) -> str:
        """A statement that adds the state `b` to the variables `a`."""
        return self._join.format(
            a=a, b=b, type="double" if torch.float64 in self.dtypes else "float"
        )


def reducer(kind: str, dtype: torch.dtype) -> Reducer:
    if kind in ("welford_reduce", "welford_combine"):
        return Reducer((dtype,) * 3, ("0",) * 3, _WELFORD)
    if kind not in (*_OPERATIONS, "argmax", "argmin"):
        raise UnsupportedError(f"it has the reduction {kind}")
    default = Reduction.default_accumulator(kind, dtype)
    assert not isinstance(default, Sequence)
    start = literal(default, dtype)
    if kind in _OPERATIONS:
        joined = formula(_OPERATIONS[kind], dtype).format("{a[0]}", "{b[0]}")
        return Reducer((dtype,), (start,), f"{{a[0]}} = {joined};")
    loses = "<" if kind == "argmax" else ">"
    return Reducer((dtype, torch.int64), (start, "MOST_I64"), _SEARCH % loses)
