"""The index and scatter family."""

import pytest
import torch

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    INF,
    assert_covers,
    case,
    check,
    each,
    leaf,
    raises_by_the_next_wait,
    real,
    whole,
)

pytestmark = needs_compiler

TABLE, SOURCE, ROWS = real(5, 4), real(7, 4), whole(0, 5, 7)
PLACES = whole(0, 4, 6, 3)
NONE = torch.zeros(0, dtype=torch.long)

CASES = [
    case("gather", torch.gather, leaf(), 0, torch.tensor([0, 0])),
    case("gather", torch.gather, TABLE, 0, NONE.view(0, 4)),
    case("index_select", torch.index_select, leaf(5, 4), 1, NONE),
    case("index_select", torch.index_select, real(), 0, torch.tensor([0])),
    case("take put_", torch.take, TABLE.mT.requires_grad_(), whole(-20, 20, 3, 9)),
    case("put_", torch.Tensor.put_, TABLE.mT, torch.tensor([3, -1, 7]), real(3)),
    case("scatter.src_out", torch.scatter, real(), 0, torch.tensor(0), real(seed=1)),
    case("scatter.value_out", torch.scatter, TABLE, 0, NONE, 2.0),
    case("scatter_add.out", torch.scatter_add, real(), 0, torch.tensor([0, 0]), real(2)),
    case("scatter.reduce_out", torch.scatter, TABLE, 0, PLACES, SOURCE, reduce="multiply"),
    case("scatter.value_reduce_out", torch.scatter, TABLE, 0, PLACES, 0.5, reduce="add"),
    *(
        case(
            "scatter_reduce.two_out",
            torch.scatter_reduce,
            table,
            0,
            PLACES,
            source,
            how,
            include_self=own,
        )
        for how in ("sum", "prod", "mean", "amax", "amin")
        for table, source, own in (
            (TABLE, SOURCE, False),
            (whole(-9, 9, 5, 4), whole(-9, 9, 7, 4), True),
        )
    ),
    case("scatter_reduce.two_out", torch.scatter_reduce, leaf(5, 4), 0, PLACES, leaf(6, 3), "amax"),
    case("index_add.out", torch.index_add, leaf(5, 4), 0, ROWS, leaf(7, 4), alpha=-1.5),
    case("index_add.out", torch.Tensor.index_add_, TABLE, 0, NONE, real(0, 4)),
    case("index_copy.out", torch.index_copy, leaf(5, 4), 1, torch.tensor([3, 0]), leaf(5, 2)),
    case("index_reduce.out", torch.index_reduce, TABLE, 0, ROWS.int(), SOURCE, "mean"),
    case("index_fill_.int_Scalar", torch.index_fill, leaf(5, 4), 1, torch.tensor([-1, 1]), -INF),
    case("index_fill_.int_Tensor", lambda x, i: x.index_fill_(0, i, x[4, 0]), TABLE, ROWS),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Indexing", CASES)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, bad: x.take(bad * 9),
        lambda x, bad: x.put_(bad * 9, x.new_ones(2)),
        lambda x, bad: x.index_fill(0, bad, 1),
        lambda x, bad: x.index_copy(0, bad, x[:2] + 1),
        lambda x, bad: x.index_reduce(0, bad, x[:2] + 1, "amax"),
        lambda x, bad: x.scatter_reduce(0, bad[:, None], x + 1, "prod"),
    ],
)
@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_a_bad_index_is_an_index_error(call, index):
    with raises_by_the_next_wait(IndexError, "out of bounds"):
        call(TABLE.to("tenon"), torch.tensor([0, index], device="tenon"))


def test_a_fill_value_that_overflows_is_refused():
    x, value = torch.zeros(3, dtype=torch.int32, device="tenon"), torch.tensor(INF, device="tenon")
    with pytest.raises(RuntimeError, match="overflow"):
        x.index_fill_(0, x[:1].long(), value)
    with pytest.raises(RuntimeError, match="overflow"):
        x.masked_fill_(x == 0, value)


@pytest.mark.sweep
@FLOATS
def test_many_terms_for_one_place(dtype):
    places, terms = whole(0, 3, 200_000), real(200_000) + 1
    for how in ("sum", "mean"):
        check(torch.scatter_reduce, real(3), 0, places, terms, how, dtype=dtype)
