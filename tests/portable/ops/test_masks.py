"""Operators that select by a mask."""

import pytest
import torch

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    NAN,
    assert_covers,
    case,
    check,
    each,
    leaf,
    raises_by_the_next_wait,
    real,
)

pytestmark = needs_compiler

X, MASK = leaf(4, 5, 3), real(4, 5) > 0
NONE = torch.zeros(0, dtype=torch.long)


def put(x, mask, values, accumulate=False):
    return x.index_put((mask,), values, accumulate)


CASES = [
    case("nonzero", torch.nonzero, MASK.mT),
    case("nonzero", torch.nonzero, torch.tensor([0, -0.0, NAN, 2])),
    case("nonzero", torch.nonzero, torch.tensor(3)),
    case("nonzero", torch.nonzero, MASK[:0]),
    case("nonzero_static", torch.nonzero_static, MASK, size=3),
    case("nonzero_static", torch.nonzero_static, MASK, size=25, fill_value=-7),
    case("masked_select masked_scatter_", torch.masked_select, X, MASK[..., None]),
    case("masked_select", torch.masked_select, real(3).cfloat(), torch.zeros(3, dtype=torch.bool)),
    case("masked_scatter_", torch.masked_scatter, X, MASK[..., None], leaf(8, 8)),
    case("index.Tensor _index_put_impl_", lambda x, mask: x[mask], X, MASK),
    case("index.Tensor", lambda x, mask: x[:, mask[0], 1:], X, MASK),
    case("index.Tensor", lambda x, none: x[:, none], X, NONE),
    case("_index_put_impl_", put, X.detach(), MASK, real()),
    case("_index_put_impl_", put, X, MASK, leaf(3), True),
    case("repeat_interleave.Tensor", torch.repeat_interleave, X, torch.tensor([2, 0, 3]), 2),
    case(
        "repeat_interleave.Tensor", torch.repeat_interleave, torch.tensor([0, 2, 1]), output_size=3
    ),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Masks", CASES)


def test_a_source_that_is_too_short_is_refused():
    with raises_by_the_next_wait(RuntimeError, "source < number of ones"):
        X.to("tenon").masked_scatter(MASK[..., None].to("tenon"), torch.ones(2, device="tenon"))


@pytest.mark.parametrize("repeats", [[2, 2], [1, 1], [4, -1]])
def test_repeats_must_add_up_to_the_size_given(repeats):
    with raises_by_the_next_wait(RuntimeError, "must add up"):
        torch.repeat_interleave(torch.tensor(repeats, device="tenon"), output_size=3)


@pytest.mark.sweep
def test_a_large_mask():
    mask = real(300, 1001) > 1
    check(torch.nonzero, mask)
    check(torch.masked_select, leaf(300, 1001), mask)
