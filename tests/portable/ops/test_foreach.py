"""The `_foreach_` operators."""

import pytest
import torch

from tests.ops.compare import assert_like_cpu, needs_compiler
from tests.portable.ops.cases import (
    INF,
    NAN,
    assert_covers,
    assert_near,
    case,
    each,
    real,
    whole,
)
from torch_tenon import _C

pytestmark = needs_compiler

SHAPES = [(3, 4), (), (0,), (7,)]
UNARY = """
    abs acos asin atan ceil clone cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p
    log2 neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc
"""
# Older versions of torch lack it.
ABSENT = "" if hasattr(torch, "_foreach_clone") else "_foreach_clone"
BINARY = "add sub mul div pow maximum minimum clamp_max clamp_min"


def tensors(seed):
    return [real(*shape, seed=seed).sigmoid() for shape in SHAPES]


def listed(name, *args, **kwargs):
    return case(
        f"_foreach_{name.removesuffix('_')}", getattr(torch, f"_foreach_{name}"), *args, **kwargs
    )


A, B, C = tensors(0), tensors(1), tensors(2)
NUMBERS = [0.5, 2, -1, 3]
INTEGERS = [whole(-99, 99, 5, dtype=dtype) for dtype in (torch.int8, torch.int64)]

CASES = [
    *(listed(name, A) for name in UNARY.split() if f"_foreach_{name}" != ABSENT),
    *(listed(name, A, B) for name in BINARY.split()),
    listed("add_", A, B, alpha=-0.5),
    listed("add_", INTEGERS, INTEGERS, alpha=3),
    listed("mul_", A, NUMBERS),
    listed("mul_", A, real()),
    case("_foreach_div", lambda x, y: torch._foreach_div_([x.mT, y[::2]], 3), real(4, 3), real(8)),
    listed("pow", 2.0, A),
    listed("addcmul_", A, B, C, 0.5),
    listed("addcdiv_", A, B, C, NUMBERS),
    listed("lerp_", A, B, 0.9),
    listed("lerp", A, B, C),
    listed("zero_", [real(3) * NAN, *INTEGERS]),
    case("_foreach_copy_", torch._foreach_copy_, [*A, real(5)], [*B, INTEGERS[0]]),
    case("_foreach_max", torch._foreach_max, [A[0], A[1], *INTEGERS]),
    *(case("_foreach_norm.Scalar", torch._foreach_norm, A[:2], p) for p in (1, 2, 3, INF)),
    case("_foreach_powsum.Scalar", torch._foreach_powsum, A, 2),
]


# A list's program is made for its dtype.
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)], ids=str
)
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Lists of tensors", CASES, but=ABSENT)


@pytest.mark.parametrize(
    ("call", "exact"),
    [
        (lambda xs: torch._foreach_addcmul(xs, xs, xs, 2), lambda x: x + 2 * x * x),
        (lambda xs: torch._foreach_mul(xs, [float(len(x)) for x in xs]), lambda x: x * len(x)),
        (torch._foreach_norm, torch.norm),
    ],
)
def test_hundreds_of_tensors_take_a_few_launches(call, exact):
    sizes = [*range(1, 300), 70_000]
    parts = real(sum(sizes)).split(sizes)
    on_device = torch.cat(parts).to("tenon").split(sizes)
    before = _C.ops.portable_counts()["launches"]
    results = call(on_device)
    assert 1 <= _C.ops.portable_counts()["launches"] - before <= len(sizes) // 10
    assert_near(torch.hstack(results), torch.hstack([exact(x.double()) for x in parts]))


def test_rows_that_share_memory_run_in_order():
    x, y = torch.ones(2, 3, device="tenon")
    torch._foreach_add_([x, x, y], [y, y, x])
    assert (x.tolist(), y.tolist()) == ([3] * 3, [4] * 3)


def test_a_write_is_seen_by_autograd():
    x = torch.ones(3, device="tenon", requires_grad=True)
    y = x.square().sum()
    with torch.no_grad():
        torch._foreach_add_([x], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("other", ["cpu", "tenon:1"])
def test_lists_may_span_devices(other):
    xs = [torch.ones(4, device="tenon"), torch.ones(4, device=other)]
    torch._foreach_mul_(xs, 3)
    assert [norm.item() for norm in torch._foreach_norm(xs)] == [6, 6]
    torch._foreach_copy_(xs[:1], [xs[1] + 1])
    assert xs[0].tolist() == [4] * 4


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (torch._foreach_add, (INTEGERS, 0.5)),
        (torch._foreach_add_, (INTEGERS, 0.5)),
        (torch._foreach_add, (A, B[:2])),
        (torch._foreach_mul, ([real(3, 4)], [real(4)])),
        (torch._foreach_sqrt, (INTEGERS,)),
        (torch._foreach_clamp_min, ([INTEGERS[0].byte()], -3)),
        (torch._foreach_neg_, ([real(1).expand(3)],)),
    ],
)
def test_promotion_broadcasting_and_errors_are_atens(function, args):
    assert_like_cpu(function, *args)
