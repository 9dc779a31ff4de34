"""Inductor's index expressions, as values of a kernel."""

import dataclasses
import functools
from collections.abc import Sequence

import sympy
import torch
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from ._kernel import Kernel, R, Value, X
from ._target import UnsupportedError, literal

# Ending runs more often than this costs more than dividing for each element.
_SHORTEST_RUN = 4
_ONE = Value("1L", torch.int64)

_WHOLE = {
    "Abs": "greatest({0}, -{0})",
    "BitwiseFn_bitwise_and": "{0} & {1}",
    "BitwiseFn_bitwise_or": "{0} | {1}",
    "BitwiseFn_bitwise_xor": "{0} ^ {1}",
}
_ANY = {
    "And": "{0} && {1}",
    "Equality": "{0} == {1}",
    "GreaterThan": "{0} >= {1}",
    "LessThan": "{0} <= {1}",
    "Max": "{0} > {1} ? {0} : {1}",
    "Min": "{0} < {1} ? {0} : {1}",
    "Not": "!{0}",
    "Or": "{0} || {1}",
    "StrictGreaterThan": "{0} > {1}",
    "StrictLessThan": "{0} < {1}",
    "Unequality": "{0} != {1}",
    "Where": "{0} ? {1} : {2}",
}
_TO_REAL = {"FloatTrueDiv": "(real){0} / {1}", "IntTrueDiv": "(real){0} / {1}", "ToFloat": "{0}"}
_TO_WHOLE = {
    **dict.fromkeys(("CeilToInt", "ceiling"), "ceil((real){0})"),
    **dict.fromkeys(("FloorToInt", "floor"), "floor((real){0})"),
    "RoundToInt": "rint((real){0})",
    "TruncToInt": "{0}",
}


def hint(size: sympy.Expr) -> int:
    """A likely value of a size, for choices that affect only speed."""
    return int(V.graph.sizevars.optimization_hint(size, fallback=8192))


@dataclasses.dataclass(frozen=True)
class _Line:
    """`start + step * j`. With no step, `start` may itself vary within the run."""

    start: Value
    step: Value | None = None


class Indexing:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._real = torch.float64 if kernel.target.float64 else torch.float32
        self._variables: dict[sympy.Symbol, Value] = {}

    def symbol_for(self, value: Value) -> sympy.Symbol:
        symbol = sympy.Symbol(f"tmp{value.text}", integer=True)
        self._variables[symbol] = value
        return symbol

    def value(self, index: sympy.Expr | int) -> Value:
        ranges = {X: self._kernel.results, R: self._kernel.terms}
        expression = sympy.sympify(index)
        if expression.is_integer and expression.has(X, R):
            expression = V.graph.sizevars.simplify_with_ranges(expression, ranges)
        return self._value(expression)

    def _value(self, expression: sympy.Expr) -> Value:
        line = self._line(expression)
        if line.step is None:
            return line.start
        text = f"{line.start.text} + {line.step.text} * j"
        return self._kernel.assign(text, torch.int64, [Value("j", torch.int64, inner=True)])

    def _apply(
        self, form: str, operands: Sequence[Value], dtype: torch.dtype | None = None
    ) -> Value:
        whole = not any(each.dtype.is_floating_point for each in operands)
        text = form.format(*(each.text for each in operands))
        return self._kernel.assign(text, dtype or (torch.int64 if whole else self._real), operands)

    def _fold(self, form: str, operands: Sequence[Value]) -> Value:
        return functools.reduce(lambda a, b: self._apply(form, (a, b)), operands)

    def _line(self, expression: sympy.Expr) -> _Line:
        if expression in (X, R):
            steps = expression == self._kernel.section.runs_along
            return _Line(Value(str(expression), torch.int64), _ONE if steps else None)
        if expression in self._variables:
            return _Line(self._variables[expression])
        if not expression.free_symbols & {X, R, *self._variables}:
            return _Line(self._size(expression))
        if type(expression).__name__ == "Identity":
            return self._line(expression.args[0])
        if expression.is_integer and (expression.is_Add or expression.is_Mul):
            lines = [self._line(each) for each in expression.args]
            if all(line.start.dtype == torch.int64 for line in lines):
                return self._sum(lines) if expression.is_Add else self._product(expression, lines)
        if isinstance(expression, FloorDiv) and all(each.is_integer for each in expression.args):
            return self._quotient(*expression.args)
        if isinstance(expression, ModularIndexing):
            base, divisor, modulus = expression.args
            if not (base.is_nonnegative and modulus.is_nonnegative):
                # Inductor writes `fmod` as this, and expects the remainder that C gives.
                parts = [self._value(FloorDiv(base, divisor)), self._value(modulus)]
                return _Line(self._apply("whole_rest({0}, {1})", parts))
            line = self._line(base) if divisor == 1 else self._quotient(base, divisor)
            return self._rest(line, base, modulus)
        if expression.is_integer and type(expression).__name__ in ("Mod", "PythonMod"):
            base, modulus = expression.args
            return self._rest(self._line(base), base, modulus)
        return _Line(self._function(expression))

    def _size(self, expression: sympy.Expr) -> Value:
        """The host computes whatever is the same for the whole launch."""
        expression = V.graph.sizevars.simplify(expression)
        whole = bool(getattr(expression, "is_integer", True)) and not expression.is_Float
        dtype = torch.int64 if whole else self._real
        if not expression.free_symbols:
            convert = bool if expression.is_Boolean else int if whole else float
            return Value(literal(convert(expression), dtype), dtype)
        python = V.graph.wrapper_code.codegen_python_sizevar(expression)
        if whole:
            return Value(self._kernel.word(python), dtype)
        return Value(f"REAL({self._kernel.word(f'float({python})')})", dtype)

    def _sum(self, lines: Sequence[_Line]) -> _Line:
        steps = [line.step for line in lines if line.step]
        start = self._fold("{0} + {1}", [line.start for line in lines])
        return _Line(start, self._fold("{0} + {1}", steps) if steps else None)

    def _product(self, expression: sympy.Expr, lines: Sequence[_Line]) -> _Line:
        steps = [line.step for line in lines if line.step]
        if len(steps) != 1:
            return _Line(self._fold("{0} * {1}", [self._value(each) for each in expression.args]))
        factors = [line.start for line in lines if not line.step]
        start = self._fold("{0} * {1}", [line.start for line in lines])
        return _Line(start, self._fold("{0} * {1}", [*steps, *factors]))

    def _ends_runs(self, line: _Line, divisor: sympy.Expr) -> bool:
        return (
            line.step == _ONE
            and not line.start.inner
            and not divisor.free_symbols & {X, R, *self._variables}
            and V.graph.sizevars.statically_known_gt(divisor, 0)
            and hint(divisor) >= _SHORTEST_RUN
        )

    def _end_run(self, start: Value, base: sympy.Expr, divisor: sympy.Expr) -> Value:
        """At the next multiple of the divisor. Returns the remainder of `start`."""
        rest = self._divide("%", start, base, divisor)
        self._kernel.section.add(
            f"run = least(run, {self._value(divisor).text} - {rest.text});", False
        )
        return rest

    def _divide(self, sign: str, number: Value, base: sympy.Expr, divisor: sympy.Expr) -> Value:
        """`number` is at most `base`, and negative only if that is."""
        extent = {X: self._kernel.results, R: self._kernel.terms}.get(base)
        if base.is_nonnegative and divisor.is_Integer and 0 < divisor < 2**32:
            small = extent is not None and extent.is_Integer and extent < 2**32
            return self._apply(f"({'u32' if small else 'u64'}){{0}} {sign} {divisor}u", [number])
        form = "floored_quotient({0}, {1})" if sign == "/" else "floored_rest({0}, {1})"
        return self._apply(form, [number, self._value(divisor)])

    def _quotient(self, base: sympy.Expr, divisor: sympy.Expr) -> _Line:
        line = self._line(base)
        if not self._ends_runs(line, divisor):
            return _Line(self._divide("/", self._value(base), base, divisor))
        self._end_run(line.start, base, divisor)
        return _Line(self._divide("/", line.start, base, divisor))

    def _rest(self, line: _Line, base: sympy.Expr, modulus: sympy.Expr) -> _Line:
        if self._ends_runs(line, modulus):
            return _Line(self._end_run(line.start, base, modulus), _ONE)
        number = line.start if line.step is None else self._value(base)
        return _Line(self._divide("%", number, base, modulus))

    def _function(self, expression: sympy.Expr) -> Value:
        kind = type(expression).__name__
        if (
            expression.is_Mul
            and (scale := expression.as_coeff_Mul()[0]).is_Rational
            and scale.q > 1
        ):
            # A third is not exact, and a multiple of three divided by three is.
            parts = [self._value(expression * scale.q), self._value(sympy.Integer(scale.q))]
            return self._apply("(real){0} / {1}", parts, self._real)
        operands = [self._value(each) for each in expression.args]
        if expression.is_Add or expression.is_Mul:
            return self._fold("{0} + {1}" if expression.is_Add else "{0} * {1}", operands)
        if expression.is_Pow and expression.exp.is_Integer and 0 < expression.exp <= 8:
            return self._fold("{0} * {1}", operands[:1] * int(expression.exp))
        if kind in ("And", "Max", "Min", "Or"):
            return self._fold(_ANY[kind], operands)
        if kind in _ANY:
            return self._apply(_ANY[kind], operands, None if kind == "Where" else torch.int64)
        if kind in _WHOLE and all(each.dtype == torch.int64 for each in operands):
            return self._apply(_WHOLE[kind], operands)
        if kind in _TO_REAL:
            return self._apply(_TO_REAL[kind], operands, self._real)
        # In float32, an index that was rounded the other way would be another element.
        if kind in _TO_WHOLE and self._real == torch.float64:
            return self._apply(_TO_WHOLE[kind], operands, torch.int64)
        raise UnsupportedError(f"it has {kind} in an index")
