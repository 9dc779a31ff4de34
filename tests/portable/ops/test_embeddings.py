"""Embeddings, and bags of them."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    assert_covers,
    assert_near,
    aten,
    case,
    distinct,
    each,
    leaf,
    raises_by_the_next_wait,
    real,
    whole,
)

pytestmark = needs_compiler

TABLE, TOKENS, OFFSETS = distinct(9, 4), whole(0, 9, 12), torch.tensor([0, 3, 3, 8])
BAGS = "_embedding_bag _embedding_bag_backward"


def dense_gradient(grad, tokens, table, offsets):
    _, owners, sizes, winners = aten._embedding_bag(table, tokens, offsets, False, 1)
    return aten._embedding_bag_dense_backward(
        grad, tokens, owners, sizes, winners, 9, False, 1, None
    )


CASES = [
    case("embedding_dense_backward", F.embedding, TOKENS, TABLE, 2, scale_grad_by_freq=True),
    case("embedding_dense_backward", F.embedding, TOKENS[:0], TABLE),
    case("embedding_renorm_", F.embedding, TOKENS, TABLE.detach(), max_norm=5.0),
    *(
        case(BAGS, F.embedding_bag, TOKENS, TABLE, OFFSETS, mode=mode, padding_idx=padding)
        for mode in ("sum", "mean", "max")
        for padding in (None, int(TOKENS[0]))
    ),
    case(BAGS, F.embedding_bag, TOKENS.int().view(3, 4), TABLE),
    case("_embedding_bag_forward_only", F.embedding_bag, TOKENS, TABLE.detach(), OFFSETS),
    case(
        "_embedding_bag_per_sample_weights_backward",
        F.embedding_bag,
        TOKENS,
        TABLE,
        OFFSETS,
        mode="sum",
        per_sample_weights=leaf(12),
    ),
    case(
        "_embedding_bag_dense_backward", dense_gradient, real(4, 4), TOKENS, TABLE.detach(), OFFSETS
    ),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Embeddings", CASES)


@pytest.mark.parametrize("last", [8, 12])
def test_the_last_bag_takes_all_the_tokens_that_are_left(last):
    table = TABLE.detach().to("tenon").requires_grad_()
    offsets = torch.tensor([0, 3, last], device="tenon")
    got = F.embedding_bag(TOKENS.to("tenon"), table, offsets, mode="sum", include_last_offset=True)
    got.sum().backward()
    assert_near(got[1], TABLE[TOKENS[3:]].sum(0))
    assert_near(table.grad[:, 0], TOKENS.bincount(minlength=9))


def test_a_sparse_gradient_on_the_cpu_takes_the_devices_forward_pass():
    tables = [TABLE.detach().to(device).requires_grad_() for device in ("tenon", "cpu")]
    for table in tables:
        tokens, offsets = TOKENS.to(table.device), OFFSETS.to(table.device)
        F.embedding_bag(tokens, table, offsets, sparse=True).square().sum().backward()
    assert_near(tables[0].grad.to_dense(), tables[1].grad.to_dense())


@pytest.mark.parametrize("offsets", [[1, 3], [0, 5, 3], [0, 13], [0, -(2**40)], [0, 2**40]])
def test_bad_offsets_are_refused(offsets):
    with raises_by_the_next_wait(RuntimeError, "offsets must start at 0"):
        F.embedding_bag(
            TOKENS.to("tenon"), TABLE.to("tenon"), torch.tensor(offsets, device="tenon")
        )


def test_a_bad_token_is_an_index_error():
    with raises_by_the_next_wait(IndexError, "index 9 is out of bounds"):
        F.embedding_bag(torch.tensor([[1, 9]], device="tenon"), TABLE.to("tenon"))
