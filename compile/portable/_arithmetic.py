"""Inductor's operations on values, which touch no memory.

As in the code that Inductor writes for CUDA, a 16-bit float is widened when it is first used and
rounded only when it is stored. Until it is used it keeps its bits, so moving it changes nothing.
A cast to float8 is asked for to lose bits, and so it always rounds.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _formulas
from ._kernel import Kernel, Value
from ._target import EIGHTHS, NARROW, UnsupportedError, literal, widened

Operand = Value | bool | int | float

_TO_BITS = {torch.float32: "bits_of_float({})", torch.float64: "bits_of_double({})"}
_FROM_BITS = {
    torch.bool: "(u8){} != 0",
    torch.float32: "float_of_bits((u32){})",
    torch.float64: "double_of_bits({})",
}
_ROUNDINGS = {"ceil_to_int": "ceil", "floor_to_int": "floor", "round_to_int": "round"}


class Arithmetic:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        # Where it is false, values are never used, and nothing may be touched or reported.
        self.mask: Value | None = None

    def apply(self, form: str, dtype: torch.dtype, *operands: Value) -> Value:
        return self.kernel.assign(form.format(*(each.text for each in operands)), dtype, operands)

    def both(self, a: Value | None, b: Value) -> Value:
        return b if a is None else self.apply("{} & {}", torch.bool, a, b)

    def convert(self, value: Operand, dtype: torch.dtype) -> Value:
        if not isinstance(value, Value):
            value = self.constant(value, dtype)
        if value.dtype == dtype:
            return value
        if value.dtype in NARROW:
            return self.convert(
                self.apply(f"from_{NARROW[value.dtype]}({{}})", torch.float32, value), dtype
            )
        if dtype in NARROW:
            return self.apply(
                f"to_{NARROW[dtype]}({{}})", dtype, self.convert(value, torch.float32)
            )
        self._require_arithmetic(value.dtype, dtype)
        if dtype == torch.bool:
            return self.apply("{} != 0", dtype, value)
        # As in ATen, -1.0 is 255 in uint8.
        wraps = (
            value.dtype.is_floating_point and not dtype.is_floating_point and dtype != torch.int32
        )
        return self.apply("(i64){}" if wraps else "{}", dtype, value)

    def from_bits(self, bits: Value, dtype: torch.dtype) -> Value:
        form = _FROM_BITS.get(dtype, "{}") if self.kernel.target.computes(dtype) else "{}"
        return self.apply(form, dtype, bits)

    def _require_arithmetic(self, *dtypes: torch.dtype) -> None:
        for dtype in dtypes:
            if not self.kernel.target.computes(dtype):
                raise UnsupportedError(f"it computes in {dtype}")

    def _common_dtype(self, *operands: Operand) -> torch.dtype:
        dtypes = {widened(each.dtype) for each in operands if isinstance(each, Value)}
        self._require_arithmetic(*dtypes)
        if len(dtypes) > 1 and dtypes & {torch.uint16, torch.uint32}:
            raise UnsupportedError(f"it mixes {dtypes}")
        # A plain number has the others' dtype, unless it is of a higher kind.
        if any(isinstance(each, float) for each in operands):
            dtypes.add(torch.float32)
        elif dtypes <= {torch.bool} and any(type(each) is int for each in operands):
            dtypes.add(torch.int64)
        return functools.reduce(torch.promote_types, dtypes or {torch.bool})

    def _elementwise(self, name: str, *operands: Operand, **options: Any) -> Value:
        if options or not all(isinstance(each, Operand) for each in operands):
            raise UnsupportedError(f"it has {name}", name)
        dtype = self._common_dtype(*operands)
        if name in _formulas.OF_FLOATS and not dtype.is_floating_point:
            dtype = torch.float64 if name == "int_truediv" else torch.float32
        values = [self.convert(each, dtype) for each in operands]
        if name in _formulas.DIVISIONS and not dtype.is_floating_point:
            by_zero = self.apply("{} == 0", torch.bool, values[1])
            if not values[1].text.removesuffix("L").strip("0").isdigit():
                self.kernel.report(self.both(self.mask, by_zero), "ZeroDivisionError")
        result = torch.bool if name in _formulas.PREDICATES else dtype
        return self.apply(_formulas.formula(name, dtype), result, *values)

    # ---- What follows has the names and parameters of Inductor's OpsHandler.

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _ROUNDINGS:
            return lambda x, dtype: self.convert(self._elementwise(_ROUNDINGS[name], x), dtype)
        return functools.partial(self._elementwise, name)

    def constant(self, value: float, dtype: torch.dtype) -> Value:
        if dtype in EIGHTHS:
            return self.convert(self.constant(value, torch.float32), dtype)
        dtype = widened(dtype)
        self._require_arithmetic(dtype)
        return Value(literal(value, dtype), dtype)

    def to_dtype(
        self,
        x: Operand,
        dtype: torch.dtype,
        src_dtype: torch.dtype | None = None,
        use_compute_types: bool = True,
    ) -> Value:
        keeps_precision = use_compute_types and not (isinstance(x, Value) and x.dtype == dtype)
        return self.convert(
            x, widened(dtype) if keeps_precision and dtype not in EIGHTHS else dtype
        )

    def trunc_to_int(self, x: Value, dtype: torch.dtype) -> Value:
        return self.convert(x, dtype)

    def to_dtype_bitcast(self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype) -> Value:
        bits = self.convert(x, src_dtype)
        if src_dtype in _TO_BITS and self.kernel.target.computes(src_dtype):
            bits = self.apply(_TO_BITS[src_dtype], torch.int64, bits)
        return self.from_bits(bits, dtype)

    def where(self, condition: Value, input: Operand, other: Operand) -> Value:
        alike = isinstance(input, Value) and isinstance(other, Value) and input.dtype == other.dtype
        dtype = (
            input.dtype if alike and isinstance(input, Value) else self._common_dtype(input, other)
        )
        choices = self.convert(input, dtype), self.convert(other, dtype)
        return self.apply("{} ? {} : {}", dtype, self.convert(condition, torch.bool), *choices)

    def masked(self, mask: Value, body: Callable[[], Value], other: float) -> Value:
        mask, outer = self.convert(mask, torch.bool), self.mask
        self.mask = self.both(outer, mask)
        value = body()
        self.mask = outer
        if other == 0 and not self.kernel.target.computes(value.dtype):
            return self.where(mask, value, Value("0", value.dtype))
        return self.where(mask, value, self.constant(other, value.dtype))

    def ldexp(self, x: Value, n: Value) -> Value:
        x = self.convert(x, self._common_dtype(x, 1.0))
        form = "ldexp({}, (int)greatest(least({}, 4096), -4096))"
        return self.apply(form, x.dtype, x, self.convert(n, torch.int64))

    def rand(self, seed: Value, offset: Value) -> Value:
        return self.apply("random_unit({}, {}, 0)", torch.float32, seed, offset)

    def randn(self, seed: Value, offset: Value) -> Value:
        return self.apply("random_normal({}, {}, 0, 1)", torch.float32, seed, offset)

    def randint64(self, seed: Value, offset: Value, low: Operand, high: Operand) -> Value:
        bounds = self.convert(low, torch.int64), self.convert(high, torch.int64)
        form = "{2} + random_bits({0}, {1}, 0) % ({3} > {2} ? (u64){3} - {2} : 1)"
        return self.apply(form, torch.int64, seed, offset, *bounds)

    def device_assert_async(self, cond: Value, msg: str) -> Value:
        self.kernel.report(self.both(self.mask, self.logical_not(cond)), msg)
        return cond
