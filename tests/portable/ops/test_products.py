"""Products of vectors, products with nothing to add up, and transposed convolutions."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    NAN,
    assert_covers,
    case,
    check,
    each,
    leaf,
    real,
    whole,
)

pytestmark = needs_compiler

CONVOLUTION = "convolution convolution_backward"
SCALES = {"beta": 0.5, "alpha": -2}

CASES = [
    case("dot", torch.dot, leaf(300), leaf(300, seed=1)),
    case("dot", torch.dot, whole(-99, 99, 9, dtype=torch.int8), whole(0, 99, 9, dtype=torch.int8)),
    case("vdot", torch.vdot, real(0), real(0)),
    case("linalg_cross", torch.linalg.cross, leaf(4, 3, 2), real(1, 3, 2), dim=1),
    case("trace", torch.trace, real(4, 6)),
    case("addmv", torch.addmv, real(4), real(4, 5), real(5), **SCALES),
    case("addmv", torch.mv, leaf(4, 5), leaf(5)),
    case("addr", torch.addr, real(5, 4).mT, real(4), real(5), **SCALES),
    case("addbmm", torch.addbmm, real(5), real(2, 4, 3), real(2, 3, 5), **SCALES),
    case("mm.out", torch.mm, leaf(0, 4), leaf(4, 3)),
    case("bmm.out", torch.bmm, leaf(2, 3, 0), leaf(2, 0, 4)),
    case("addmm.out", torch.addmm, leaf(4), leaf(3, 0), leaf(0, 4), **SCALES),
    case("baddbmm.out", torch.baddbmm, real(4) * NAN, real(2, 3, 0), real(2, 0, 4), beta=0),
    case(CONVOLUTION, F.conv_transpose1d, leaf(2, 4, 5), leaf(4, 3, 4), leaf(3), 2, 1),
    case(
        CONVOLUTION,
        F.conv_transpose2d,
        leaf(2, 4, 5, 3),
        leaf(4, 3, 3, 2),
        leaf(6),
        2,
        1,
        1,
        2,
        (1, 2),
    ),
    case(CONVOLUTION, F.conv2d, leaf(0, 2, 5, 5), leaf(3, 2, 3, 3), leaf(3)),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Products", CASES)


@pytest.mark.sweep
@FLOATS
def test_real_sizes(dtype):
    check(torch.dot, real(2_000_000) + 1, real(2_000_000, seed=1) + 1, dtype=dtype)
    check(F.conv_transpose2d, leaf(2, 16, 112, 112), leaf(16, 3, 4, 4), leaf(3), 2, 1, dtype=dtype)
