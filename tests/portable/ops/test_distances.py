"""The distances between all pairs of points."""

import pytest
import torch

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    INF,
    assert_covers,
    case,
    check,
    each,
    leaf,
)

pytestmark = needs_compiler

X, Y = leaf(2, 1, 4, 3), leaf(3, 5, 3)
DIRECT = {"compute_mode": "donot_use_mm_for_euclid_dist"}

CASES = [
    *(case("_cdist_forward _cdist_backward", torch.cdist, X, Y, p, **DIRECT) for p in (0, 1, 2, 3)),
    case("_cdist_forward", torch.cdist, leaf(4, 3), leaf(5, 3), INF),
    *(case("_cdist_backward", torch.cdist, leaf(4, 3), leaf(4, 3), p) for p in (0.5, 2)),
]


@each(CASES)
def test_matches_float64(call):
    call.check()


def test_every_operator_has_a_case():
    assert_covers("Distances", CASES)


@pytest.mark.sweep
def test_a_detectors_boxes():
    check(torch.cdist, leaf(800, 4), leaf(60, 4), 1)
