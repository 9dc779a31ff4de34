"""Elementwise adapters against the CPU, on seeded mixes of dtypes, layouts and special values."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import (
    OnCpu,
    assert_like_cpu,
    needs_kernels,
    only_on_the_driver,
    ops_off_the_driver,
)
from tests.support import put, ramp

pytestmark = [needs_kernels, pytest.mark.filterwarnings("ignore::UserWarning")]

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.complex64]
SPECIALS = [0.0, -0.0, 1.0, math.inf, -math.inf, math.nan]
TOO_LARGE = 1e5
NUMBERS = [0, 1, 2, -3, 300, True, 0.5, -0.5, 0.1, TOO_LARGE, math.nan]

# Each operand is a tensor (t), a Python number (n), either (e) or a mask (m).
OPERATORS = {
    **dict.fromkeys(["neg", "abs", "reciprocal", "sqrt", "rsqrt", "exp", "log", "sin", "cos"], "t"),
    **dict.fromkeys(["tanh", "sigmoid", "silu", "relu", "isnan", "isneginf", "logical_not"], "t"),
    **dict.fromkeys(["add", "sub", "rsub", "mul", "div", "pow"], "te"),
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge"], "te"),
    **dict.fromkeys(["maximum", "minimum", "logical_and", "logical_or"], "tt"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], "te"),
    **dict.fromkeys(["tanh_backward", "sigmoid_backward", "silu_backward"], "tt"),
    **dict.fromkeys(["clamp_min", "clamp_max", "fill"], "tn"),
    **dict.fromkeys(["addcmul", "addcdiv"], "ttt"),
    **dict.fromkeys(["tril", "triu", "bitwise_not"], "t"),
    "clamp": "tnn",
    "lerp": "tte",
    "where": "mtt",
    "masked_fill": "tmn",
}


def draw_tensor(rng, dtype, shape, specials):
    values = torch.randn(2 * math.prod(shape)) * 3
    if specials and dtype.is_floating_point:
        for i in range(0, len(values), 3):
            values[i] = rng.choice(SPECIALS)
    values = values > 0 if dtype == torch.bool else values.to(dtype)
    if dtype.is_complex:
        values = values * (1 + 2j)
        values = values.conj() if rng.random() < 0.3 else values
    pairs = values.view(*shape, 2)
    return rng.choice([pairs[..., 1], pairs[..., 0].clone(), values[::2].view(shape[::-1]).T])


def draw_operand(rng, kind, dtype, specials, first):
    if kind == "n" or (kind == "e" and rng.random() < 0.4):
        return rng.choice(NUMBERS)
    if kind == "m":
        dtype = torch.bool
    elif not first and rng.random() < 0.4:
        dtype = rng.choice(DTYPES)
    shape = (3, 4) if first else rng.choice([(3, 4), (3, 4), (4,), (3, 1), (), (2, 3, 4)])
    return draw_tensor(rng, dtype, shape, specials)


def find(name, home=torch):
    """Python's function, or else ATen's, or None."""
    return getattr(home, name, None) or getattr(torch.ops.aten, name, None)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_agrees_with_the_cpu_or_fails_like_it(name):
    rng = random.Random(name)
    function, in_place = find(name), find(name + "_", torch.Tensor)
    if hasattr(torch, name):
        takes_out = name not in ("relu", "isnan", "rsub", "fill", "masked_fill")
    else:
        takes_out = "out" in function.overloads()
    # Which of inf and NaN a chain of operations gives depends on how it is grouped.
    specials = name not in ("lerp", "addcmul", "addcdiv", "silu_backward")
    on_the_driver = 0
    for _ in range(100):
        dtype = rng.choice(DTYPES)
        if (name, dtype) == ("abs", torch.bool):  # The device takes it, as CUDA does.
            continue
        args = [
            draw_operand(rng, k, dtype, specials, i == 0) for i, k in enumerate(OPERATORS[name])
        ]
        if name in ("add", "sub", "rsub") and dtype == torch.float16 and args[1] is TOO_LARGE:
            continue  # The CPU rounds it to infinity first, where the device and CUDA do not.
        call, kwargs = function, {}
        if name in ("add", "sub") and rng.random() < 0.4:
            kwargs["alpha"] = rng.choice([2, -1, 0.5, 300])
        if in_place and rng.random() < 0.3:
            call = in_place
        elif takes_out and rng.random() < 0.4:
            shape = rng.choice([(0,), (3, 4)])
            kwargs["out"] = draw_tensor(rng, rng.choice([dtype, *FLOATS]), shape, specials=False)
        torch.tenon.reset_op_stats()
        try:
            on_the_driver += assert_like_cpu(call, *args, **kwargs) and not ops_off_the_driver()
        except BaseException as error:
            error.add_note(f"{call} of {args} with {kwargs}")
            raise
    assert on_the_driver > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [name for name in OPERATORS if not name.startswith("bitwise")])
def test_an_operator_rounds_a_16_bit_result_once(name, dtype):
    generator, numbers = torch.Generator().manual_seed(0), iter([0.375, 2.5])

    def draw(kind):
        values = torch.randn(40, 50, generator=generator) * 2
        return next(numbers) if kind == "n" else values > 0 if kind == "m" else values.to(dtype)

    kinds = OPERATORS[name]
    args = [draw(kind) for kind in kinds]
    want = find(name)(*(x.double() if k in "te" else x for k, x in zip(kinds, args, strict=True)))
    got = find(name)(*(put(x) if torch.is_tensor(x) else x for x in args)).cpu()
    same = torch.isclose(got, want.to(got.dtype), rtol=0, atol=0, equal_nan=True)
    # float32's own error tips a rare result over. A second rounding tips about one in five.
    assert same.float().mean() > 0.99


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "function",
    [F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, F.relu, torch.tanh, torch.sigmoid],
)
def test_activations_and_their_gradients(function, dtype):
    with only_on_the_driver():
        assert assert_like_cpu(function, torch.linspace(-6, 6, 25, dtype=dtype, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scalars_are_rounded_to_16_bits_in_comparisons_and_not_in_arithmetic(dtype):
    x, scale = torch.tensor([0.1, 2**-10, 3], dtype=dtype), torch.tensor(2.0**17)
    with only_on_the_driver():
        assert (put(x) == 0.1).tolist() == [True, False, False]
        assert (put(x) < put(torch.tensor(0.1))).tolist() == [False, True, False]
        for factor in (scale, put(scale), scale.item()):
            assert torch.equal((put(x) * factor).cpu(), x * scale)


@pytest.mark.parametrize("function", [torch.add, torch.mul, torch.div, torch.lt, torch.maximum])
def test_a_zero_dim_cpu_tensor_is_a_constant(function):
    x, scalar = torch.arange(6, dtype=torch.int32), torch.tensor(2.5, dtype=torch.float64)
    with only_on_the_driver():
        assert assert_like_cpu(function, x, OnCpu(scalar))
        assert assert_like_cpu(function, OnCpu(scalar), x)


def test_overlap_is_allowed_and_refused_as_on_the_cpu():
    x = ramp(4, 4)
    with only_on_the_driver():
        assert assert_like_cpu(torch.Tensor.add_, x[:, 0], x[:, 1])
        assert assert_like_cpu(torch.Tensor.mul_, x, x)
    assert not assert_like_cpu(torch.Tensor.add_, x[1:], x[:-1])
    assert not assert_like_cpu(torch.Tensor.add_, x[:1].expand(4, 4), ramp(4, 4))
    assert assert_like_cpu(torch.Tensor.fill_, x[:1].expand(4, 4), 7)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, *FLOATS])
@pytest.mark.parametrize(
    "bounds", [(0, 5, 1), (9, 2, -3), (0, 1, 0.1), (3, 3, 1), (0, 5, -1), (0, 5, 0)]
)
def test_arange(bounds, dtype):
    if torch.__version__.startswith("2.11.") and (bounds[2], dtype) == (0.1, torch.int64):
        pytest.skip("this torch's CPU kernel divides by zero, which kills the process")
    assert_like_cpu(lambda out: torch.arange(*bounds, out=out), torch.empty(0, dtype=dtype))


def test_a_tensor_of_more_dimensions_than_the_abi_takes_another_route():
    assert assert_like_cpu(torch.neg, ramp(*[1] * 17, 2))
