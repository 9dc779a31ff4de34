"""Sorting, selection, search, sets and histograms."""

import pytest
import torch

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    INF,
    NAN,
    assert_covers,
    assert_near,
    case,
    check,
    distinct,
    each,
    on_the_device,
    real,
    whole,
)

pytestmark = needs_compiler

TIED = torch.tensor([[1, NAN, -0.0, INF, 0, 1, -INF, NAN, 1], [2, 2, 2, 2, 1, 1, 1, 1, 3]])
LINES = real(3, 9).sort().values
COUNTS = whole(0, 7, 40)

CASES = [
    case("sort.stable", torch.sort, TIED, stable=True),
    case("sort.stable", torch.sort, TIED, stable=True, descending=True),
    case("sort.stable", torch.sort, distinct(3, 40, 2).detach().mT.requires_grad_(), dim=2),
    case("sort.stable", torch.sort, whole(0, 2, 50).bool(), stable=True),
    case("sort.stable", torch.sort, real()),
    case("sort.stable", torch.sort, real(3, 0)),
    case("topk", torch.topk, distinct(3, 70), 5),
    case("topk", torch.topk, distinct(70, 3), 70, 0, False),
    case("topk", torch.topk, real(2, 3), 0),
    case("kthvalue.values", torch.kthvalue, distinct(5, 30), 7),
    case("median", torch.median, distinct(5, 6)),
    case("median", torch.median, TIED),
    case("nanmedian", torch.nanmedian, TIED),
    case("median.dim_values", torch.median, distinct(6, 5), 0, True),
    case("nanmedian.dim_values", lambda x: x.nanmedian(1).values, TIED),
    case("searchsorted.Tensor", torch.searchsorted, LINES, LINES.flip(1), right=True),
    case("searchsorted.Tensor", torch.searchsorted, LINES[0], TIED, out_int32=True),
    case("searchsorted.Tensor", torch.searchsorted, COUNTS, COUNTS, sorter=COUNTS.argsort()),
    case("searchsorted.Scalar", torch.searchsorted, torch.arange(5), 2.5),
    case("bucketize.Tensor", torch.bucketize, real(4, 5), LINES[1]),
    case("isin.Tensor_Tensor", torch.isin, whole(0, 20, 4, 5), COUNTS[::3]),
    case("isin.Tensor_Tensor", torch.isin, TIED, torch.tensor([0, NAN, 3]), invert=True),
    case("isin.Tensor_Tensor", torch.isin, COUNTS, COUNTS[:0]),
    case("isin.Tensor_Scalar", torch.isin, COUNTS, 3),
    case("isin.Scalar_Tensor", torch.isin, 3, COUNTS),
    case("_unique", torch._unique, COUNTS, True, True),
    case("_unique2", torch.unique, COUNTS.view(5, 8), return_inverse=True, return_counts=True),
    case("unique_consecutive", torch.unique_consecutive, COUNTS // 4, True, True),
    case("bincount", torch.bincount, COUNTS, minlength=9),
    case("histc", torch.histc, real(60), 8, -2, 2),
    case("histc", torch.histc, COUNTS.float(), 4),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Sorting and searching", CASES)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)], ids=str
)
def test_a_vocabulary_is_sorted_stably(dtype):
    logits = real(2, 50257).to(dtype)
    want = logits.double().sort(descending=True, stable=True)
    with on_the_device("sort.stable", "topk"):
        got, top = logits.to("tenon").sort(descending=True), logits.to("tenon").topk(50)
    assert torch.equal(got.indices.cpu(), want.indices)
    assert torch.equal(got.values.cpu().double(), want.values)
    assert torch.equal(top.indices.cpu(), want.indices[:, :50])


def test_integers_keep_all_their_bits():
    check(torch.sort, 2**62 + whole(-9, 9, 40), stable=True)


def test_the_median_of_an_expanded_dimension():
    row = real(5).to("tenon")
    assert torch.equal(row.expand(4, 5).median(0).values, row)


def test_weights_are_counted():
    weights = real(40)
    with on_the_device("bincount"):
        got = COUNTS.to("tenon").bincount(weights.to("tenon"))
    assert_near(got, COUNTS.bincount(weights.double()))


def test_a_histogram_takes_integers_as_on_cuda():
    with on_the_device("histc"):
        got = torch.histc(COUNTS.int().to("tenon"), 7, 0, 6)
    assert_near(got, COUNTS.bincount().int())


def test_a_histogram_counts_large_equal_numbers():
    assert torch.histc(torch.full((5,), 1e8, device="tenon"), 3).sum().item() == 5
