"""Elementwise operators: every row of the table of formulas, and those that do not fit it."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import OnCpu, assert_like_cpu, needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    INF,
    NAN,
    PRECISION,
    assert_covers,
    assert_near,
    aten,
    case,
    channels_last,
    check,
    each,
    leaf,
    on_the_device,
    raises_by_the_next_wait,
    real,
    whole,
)

pytestmark = needs_compiler

SPECIAL = [0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 3, 6, 1e-3, 20, -20, 100, -100, 1e20, INF, -INF, NAN]
UNARY = """
    acos acosh asin asinh atan atanh ceil cosh digamma erf erfc erfinv exp2 expm1 floor frac
    hardsigmoid hardswish isneginf isposinf lgamma log10 log1p log2 mish round sgn sign signbit
    sinc sinh special_entr tan trunc
"""
BINARY = """
    _prelu_kernel atan2 clamp_max clamp_min copysign floor_divide fmax fmin fmod heaviside hypot
    logaddexp logaddexp2 logical_and logical_or logical_xor mish_backward remainder
    special_xlog1py xlogy hardsigmoid_backward hardswish_backward
"""
# For each row that takes floats: how many tensors it takes, and then its numbers.
FLOATING = {
    **dict.fromkeys(UNARY.split(), (1,)),
    **dict.fromkeys(BINARY.split(), (2,)),
    "clamp": (3,),
    "elu": (1, 0.5, 1.5, 2),
    "hardshrink": (1, 0.5),
    "hardshrink_backward": (2, 0.5),
    "hardtanh": (1, -0.5, 3),
    "hardtanh_backward": (2, -0.5, 3),
    "leaky_relu": (1, 0.1),
    "leaky_relu_backward": (2, 0.1, False),
    "logit": (1, 0.125),
    "logit_backward": (2, 0.125),
    "nan_to_num": (1, 1, 2, -3),
    "softplus": (1, 2, 10),
    "softplus_backward": (2, 0.5, 5),
    "softshrink": (1, 0.5),
    "softshrink_backward": (2, 0.5),
    "threshold": (1, 0.5, -2),
    "threshold_backward": (2, 0.5),
}
WHOLE_UNARY = "ceil floor round trunc sgn sign signbit isneginf isposinf nan_to_num"
WHOLE_BINARY = """
    bitwise_left_shift bitwise_right_shift __lshift_ __rshift_ __ilshift_ __irshift_ clamp_max
    clamp_min floor_divide fmax fmin fmod gcd heaviside lcm logical_and logical_or logical_xor
    remainder
"""
WHOLE = {
    **dict.fromkeys(WHOLE_UNARY.split(), (1,)),
    **dict.fromkeys(WHOLE_BINARY.split(), (2,)),
    "clamp": (3,),
    "threshold": (1, 3, 7),
}
# The CPU's vector code treats NaN in these otherwise than its scalar code and CUDA do.
UNSETTLED = {
    "hardshrink_backward",
    "hardtanh_backward",
    "softshrink_backward",
    "logit_backward",
    "hardswish_backward",
}
# Repeating the operands reaches the programs that are made for one dtype and layout.
SIZES = pytest.mark.parametrize("repeats", [1, pytest.param(80, marks=pytest.mark.sweep)])


def operator(family):
    packet = getattr(aten, family + "_" * family.startswith("__"))
    # Trying their other overloads first would print the tensors, on the device.
    return packet.Tensor if family.startswith("clamp") else packet


def all_pairs(values, count, repeats):
    columns = torch.cartesian_prod(values, values).unbind(1) if count > 1 else (values,)
    return [
        column.repeat(repeats) for column in (*columns, columns[0].roll(len(values) * 3))[:count]
    ]


def assert_elementwise(family, tensors, numbers, wide):
    want = operator(family)(*(x.to(wide, copy=True) for x in tensors), *numbers)
    with on_the_device(family):
        got = operator(family)(*(x.to("tenon") for x in tensors), *numbers)
    assert got.dtype == (torch.bool if want.dtype == torch.bool else tensors[0].dtype)
    precision = PRECISION.get(got.dtype, 0)
    # Twice, since the reference is rounded too.
    torch.testing.assert_close(
        got.cpu(), want.to(got.dtype), rtol=2 * precision, atol=min(precision, 1e-6), equal_nan=True
    )


@SIZES
@pytest.mark.parametrize("family", FLOATING)
def test_a_formula_on_floats(family, repeats):
    count, *numbers = FLOATING[family]
    values = torch.cat([torch.tensor(SPECIAL[: -1 if family in UNSETTLED else None]), real(13)])
    for dtype in (torch.float32, torch.bfloat16, torch.float16)[: 3 if repeats == 1 else 2]:
        assert_elementwise(
            family, all_pairs(values.to(dtype), count, repeats), numbers, torch.float64
        )


@SIZES
@pytest.mark.parametrize("family", WHOLE)
def test_a_formula_on_integers(family, repeats):
    count, *numbers = WHOLE[family]
    values = torch.tensor([1, -1, 2, 3, -7, 8, 12, 31, 64, 100, -127, 127, 2**31 - 1, 2**62 + 1])
    if family not in ("floor_divide", "fmod", "remainder"):
        values = F.pad(values, (1, 0))
    for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64)[:: 1 if repeats == 1 else 3]:
        assert_elementwise(
            family, all_pairs(values.to(dtype), count, repeats * 2 - 1), numbers, dtype
        )


X, Y = leaf(4, 6), leaf(4, 6, seed=1)
INTEGERS = whole(-9, 9, 4, 6)

CASES = [
    *(
        case("div.out_mode", torch.div, X.detach() * 9, 0.75, rounding_mode=mode)
        for mode in (None, "floor", "trunc")
    ),
    *(
        case("div.out_mode", torch.div, INTEGERS, -4, rounding_mode=mode)
        for mode in ("floor", "trunc")
    ),
    case("pow.Tensor_Tensor_out", torch.pow, INTEGERS, INTEGERS.flip(0) * 3),
    case("pow.Tensor_Scalar_out", torch.pow, INTEGERS.char(), 5),
    case("pow.Scalar_out", torch.pow, 2, INTEGERS.abs()),
    case("round.decimals", torch.round, X.detach(), decimals=1),
    case("round.decimals", torch.round, X.detach() * 99, decimals=-1),
    case("elu_backward", F.selu, X),
    case("elu_backward", lambda x: F.elu(x.clone(), inplace=True), X, roundings=2),
    case(
        "log_sigmoid_forward log_sigmoid_backward", F.logsigmoid, (X * 30).detach().requires_grad_()
    ),
    case("_prelu_kernel_backward", F.prelu, X, leaf(6), roundings=2),
    case("glu glu_backward", F.glu, X),
    case("native_dropout_backward", aten.native_dropout_backward, X.detach(), Y > 0, 1.25),
    case("masked_fill_.Tensor", torch.masked_fill, X, Y[0] > 0, leaf()),
    case("atan2", torch.atan2, channels_last(real(2, 3, 4, 5)), real(5)),
    case("remainder", torch.remainder, 2.5, X.detach()),
    case("clamp", torch.clamp, X.detach(), None, real(6)),
    case("erf", torch.erf, real(0, 3)),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    own = "nextafter abs complex.out polar.out _assert_async _assert_async.msg"
    assert_covers("Elementwise", CASES, but=" ".join([*FLOATING, *WHOLE, own]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_limits_of_a_dtype(dtype):
    info, x = torch.finfo(dtype), torch.tensor([1, -1, 0], dtype=dtype, device="tenon")
    with on_the_device("nextafter", "nan_to_num"):
        above, finite = x.nextafter(x + 1), (x * INF).nan_to_num()
    assert above.cpu().double().tolist() == [1 + info.eps, info.eps / 2 - 1, info.tiny * info.eps]
    assert finite.tolist() == [info.max, info.min, 0]


def test_complex_numbers():
    x, y = X.detach(), Y.detach()
    with on_the_device("complex.out", "polar.out", "abs"):
        made = torch.complex(x.to("tenon"), y.to("tenon"))
        turned, size = torch.polar(x.to("tenon"), y.to("tenon")), (made * 1e30).conj().abs()
    assert_near(made, torch.complex(x, y))
    assert_near(turned, torch.polar(x, y))
    assert_near(size, x.double().hypot(y.double()) * 1e30)


def test_a_complex_rotary_embedding():
    def rotated(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(torch.view_as_complex(x) * turns)

    check(rotated, leaf(3, 4, 2), real(4))


def test_assertions_wait_for_nothing_and_fail_later():
    yes = torch.ones((), device="tenon")
    with on_the_device("_assert_async", "_assert_async.msg"):
        torch._assert_async(yes)
        torch._assert_async(yes, "unseen")
    with raises_by_the_next_wait(RuntimeError, "the reason"):
        torch._assert_async(yes - 1, "the reason")


def test_an_integer_divisor_of_zero_is_an_error():
    with raises_by_the_next_wait(RuntimeError, "ZeroDivisionError"):
        INTEGERS.to("tenon") % torch.zeros(6, dtype=torch.long, device="tenon")


@pytest.mark.parametrize("function", [torch.remainder, torch.fmod])
def test_a_divisor_is_rounded_to_16_bits_as_in_aten(function):
    x = torch.tensor([100, -7], dtype=torch.bfloat16)
    assert_near(function(x.to("tenon"), 0.3), function(x.double(), 0.30078125))


def test_the_slope_of_elu_at_nan_is_cudas():
    x = torch.tensor([NAN], device="tenon", requires_grad=True)
    assert torch.autograd.grad(F.elu(x), x)[0].item() == 1


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (torch.erf, (INTEGERS,)),
        (torch.remainder, (INTEGERS.byte(), -3)),
        (torch.remainder, (INTEGERS, OnCpu(torch.tensor(2.5)))),
        (torch.logical_and, (INTEGERS.bool(), X.detach())),
        (torch.clamp, (INTEGERS, 0.5)),
        (torch.clamp, (INTEGERS.char(), 0, 300)),
        (torch.Tensor.atan2_, (real(6), X.detach())),
        (torch.Tensor.erf_, (INTEGERS,)),
        (torch.Tensor.erf_, (real(1).expand(3),)),
        (lambda x: x[1:].fmax(x[:-1]), (real(5),)),
        (lambda x: torch.fmax(x[1:], x[1:], out=x[:-1]), (real(5),)),
        (lambda x: torch.fmax(x[::2], x[1::2], out=x[::2]), (real(6),)),
        (lambda x: x._neg_view().erf(), (real(6),)),
    ],
)
def test_promotion_overlap_and_errors_are_atens(function, args):
    assert_like_cpu(function, *args)
