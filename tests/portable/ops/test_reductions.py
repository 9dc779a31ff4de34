"""Reductions and scans."""

import pytest
import torch

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    INF,
    NAN,
    assert_covers,
    aten,
    case,
    check,
    distinct,
    each,
    leaf,
    on_the_device,
    real,
    whole,
)

pytestmark = needs_compiler

X = leaf(4, 5, 6)
ODD = torch.tensor([[1, NAN, 3, NAN], [2, 5, 5, 2], [-INF, -INF, -INF, -INF], [0, INF, 0, -1]])
BITS = whole(0, 2, 3, 4, 2).bool()

CASES = [
    case("max.dim", torch.max, distinct(4, 5, 6), 1),
    case("max.dim", torch.max, ODD, 1, True),
    case("max.dim", torch.max, BITS, 0),
    case("min.dim", torch.min, ODD, 1),
    case("min.dim", torch.min, real(), 0),
    case("argmin", torch.argmin, distinct(4, 5).mT),
    case("argmin", torch.argmin, whole(-3, 3, 4, 9, dtype=torch.int8), 1),
    case("aminmax", torch.aminmax, ODD, dim=0),
    case("prod", torch.prod, real(3, 4)),
    case("prod", torch.prod, real(0)),
    case("prod.dim_int", torch.prod, whole(1, 99, 3, 4, dtype=torch.int8), 1),
    case("nansum", torch.nansum, ODD, 1),
    case("mean.out", torch.mean, real(3, 0), 1),
    case("all.dims", torch.all, BITS, (0, 2)),
    case("any.dims", torch.any, BITS.byte()[:0], (0, 2)),
    case("count_nonzero.dim_IntList", torch.count_nonzero, ODD, (0,)),
    case("var.correction", torch.var, X, (0, 2), roundings=3),
    case("std.correction", torch.std, X.detach() + 50, 1, correction=0, keepdim=True),
    case("var_mean.correction", torch.var_mean, X.detach()),
    case("std_mean.correction", torch.std_mean, X.detach().mT, -1),
    *(
        case("linalg_vector_norm", torch.linalg.vector_norm, X.detach(), order, 1)
        for order in (0, INF, -INF, -1.5)
    ),
    case("norm.ScalarOpt_dim", aten.norm.ScalarOpt_dim, X.detach(), 3, [1]),
    case(
        "norm.ScalarOpt_dim_dtype", lambda x: aten.norm(x, 2, [0], False, dtype=x.dtype), X.detach()
    ),
    case("renorm", torch.renorm, X.detach(), 2, 1, 5),
    case("cumsum", torch.cumsum, real(), 0),
    case("cumprod", torch.cumprod, X.detach(), 1),
    case("cumprod", lambda x: x.cumprod_(0), whole(1, 9, 40)),
    case("_logcumsumexp", torch.logcumsumexp, real(2, 300) * 30, 1),
    case("_logcumsumexp", torch.logcumsumexp, ODD, 1),
    case("_cummax_helper", torch.cummax, ODD, 1),
    case("_cummin_helper", torch.cummin, whole(0, 200, 600, 2), 0),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Reductions and scans", CASES, but="equal")


def test_equal():
    x = real(3, 4).to("tenon")
    with on_the_device("equal"):
        assert [torch.equal(x, y) for y in (x.clone(), x + 1, x[0])] == [True, False, False]


@pytest.mark.parametrize("value", [0.1, 1e6 + 0.1, 3e38])
def test_equal_numbers_have_no_spread(value):
    x = torch.full((3, 601), value, device="tenon")
    spread, mean = torch.std_mean(x, 1)
    assert spread.tolist() == [0, 0, 0]
    assert torch.equal(mean, x[:, 0])


def test_no_degrees_of_freedom_give_nan_and_a_warning():
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert torch.ones(1, device="tenon").var().isnan().item()


@pytest.mark.sweep
@FLOATS
def test_millions_of_terms(dtype):
    x = real(3_000_000) + 10
    check(torch.var_mean, x, dtype=dtype)
    check(torch.nansum, x, dtype=dtype)
    check(torch.max, x.view(-1, 3), 0, dtype=dtype)
    check(torch.logcumsumexp, x[:300_000], 0, dtype=dtype)
    check(torch.cummax, x[:300_000], 0, dtype=dtype)
    check(torch.cumprod, 1 + real(5000) / 64, 0, dtype=dtype)
