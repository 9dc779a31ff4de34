"""Operators that make a tensor from a formula of its indices."""

import torch

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import FLOATS, assert_covers, case, each, real

pytestmark = needs_compiler


def made(factory, *args):
    return lambda like: factory(*args, dtype=like.dtype, device=like.device)


CASES = [
    case("eye.out", lambda out: torch.eye(3, out=out), real(3, 3).mT),
    case("eye.m_out", made(torch.eye, 3, 5), real()),
    *(case("linspace.out", made(torch.linspace, -2, 7.5, n), real()) for n in (0, 1, 2, 1001)),
    case("logspace.out", made(torch.logspace, -2, 3, 11, 2.5), real()),
    case("arange.start_out", made(torch.arange, 4, 4), real()),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Factories", CASES)


def test_both_ends_are_exact():
    got = torch.linspace(1e-4, 0.02, 1000, device="tenon")
    assert got[[0, -1]].tolist() == torch.tensor([1e-4, 0.02]).tolist()
