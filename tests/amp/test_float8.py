"""Casts to and from float8, moving it, and the scaled product, on whichever driver is loaded."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.amp import float8
from tests.amp.float8 import (
    E4M3,
    E5M2,
    EVERY_CODE,
    FORMATS,
    HAS_CASTS,
    HAS_FLOAT8,
    LINE,
    PIECE,
    RECIPES,
    WHOLE,
    Factor,
    assert_same_bits,
    exact_product,
    first_operator,
    hard_floats,
    on_the_device,
    second_operator,
)
from tests.ops.compare import HAS_KERNELS, PORTABLE
from tests.support import ON_CUDA, assert_matches, put


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_cast_from_float32_has_the_bits_of_torchs(dtype):
    x = hard_floats()
    with on_the_device(HAS_CASTS):
        got = put(x).to(dtype)
    assert_same_bits(got, x.to(dtype))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize(
    "other",
    [
        torch.float,
        torch.bfloat16,
        torch.half,
        torch.double,
        torch.long,
        torch.bool,
        torch.cfloat,
        *FORMATS,
    ],
    ids=str,
)
def test_casts_between_float8_and_other_dtypes(dtype, other):
    x = EVERY_CODE.view(dtype).view(16, 16).T
    if other == torch.int64:
        x = x.float().nan_to_num(0, 0, 0).to(dtype)
    with on_the_device(HAS_CASTS):
        got = put(x).to(other)
        back = got.real.to(dtype) if other.is_complex else got.to(dtype)
    want = x.to(other)
    for ours, theirs in ((got, want), (back, (want.real if other.is_complex else want).to(dtype))):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        wide = torch.complex128
        torch.testing.assert_close(
            ours.cpu().to(wide), theirs.to(wide), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_double_is_rounded_to_float32_first(dtype):
    ties = torch.tensor([1.0625, 1.125], dtype=torch.float64) + 2.0**-40
    assert_same_bits(put(ties).to(dtype), ties.to(dtype))


def assigned(x, index):
    x[index] = x[:2].clone()
    return x


MOVES = {
    "transpose": lambda x, i: x.T.contiguous(),
    "clone": lambda x, i: x[::2, 1:].clone(),
    "cat": lambda x, i: torch.cat([x, x.T], 1),
    "cat into": lambda x, i: torch.cat([x, x], out=x.new_empty(0)),
    "stack": lambda x, i: torch.stack([x, x.T], 2),
    "repeat": lambda x, i: x.repeat(2, 1),
    "zeros": lambda x, i: torch.zeros_like(x),
    "pad": lambda x, i: F.pad(x, (1, 2)),
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "index_put": assigned,
    "scatter": lambda x, i: x.scatter(0, i[None], x),
}
PORTABLE_MOVES = {
    "flip": lambda x, i: x.flip(0),
    "roll": lambda x, i: x.roll(3, 1),
    "where": lambda x, i: torch.where(i > 3, x[:2, :2], x[2:4, :2]),
    "mask": lambda x, i: x[:2][i > 3],
    "masked_fill": lambda x, i: x[:, :2].masked_fill(i > 3, 0),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
}


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2fnuz], ids=str)
def test_elements_move_as_bytes(dtype):
    x, index = EVERY_CODE.view(16, 16), torch.tensor([7, 2])
    moves = MOVES | PORTABLE_MOVES if PORTABLE or ON_CUDA else MOVES
    for name, move in moves.items():
        if name in ("gather", "scatter") and not HAS_KERNELS:
            continue  # The CPU has no kernel.
        with on_the_device(HAS_KERNELS):
            got = move(put(x).view(dtype), put(index))
        assert_same_bits(got, move(x.clone(), index).view(dtype))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_number_is_rounded_before_it_fills(dtype):
    for value in (0.3, -2, True, math.nan, torch.tensor(0.3), torch.tensor(0.3).to(dtype)):
        with on_the_device(HAS_KERNELS and not isinstance(value, torch.Tensor)):
            got = torch.empty(3, dtype=dtype, device="tenon").fill_(value)
        assert_same_bits(got, torch.empty(3, dtype=dtype).fill_(value))


def test_bytes_do_not_stand_in_where_the_numbers_matter():
    x, index = put(torch.ones(4)).to(E4M3), put(torch.tensor([0, 1]))
    for call in (
        lambda: x.index_put_((index,), x[:2].view(torch.uint8)),
        lambda: torch.cat([x, x.to(E5M2)]),
        lambda: x.clone().scatter_(0, index, 1.0, reduce="add"),
        lambda: x + x,
    ):
        with pytest.raises(RuntimeError):
            call()


@pytest.mark.parametrize("operator", [first_operator, second_operator])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_scaled_product_is_rounded_once(recipe, operator):
    # With three rows and three blocks, the shape of a table of scales does not show its order.
    for m, n, k, dtype in ((132, 144, 272, torch.bfloat16), (3, 3, 300, torch.float32)):
        a, b = Factor(m, k, RECIPES[recipe][0], E5M2), Factor(n, k, RECIPES[recipe][1])
        bias = torch.randint(-99, 99, (n,)).to(dtype)
        multiply, tensors = operator(a, b, bias, dtype)
        with on_the_device(HAS_FLOAT8):
            got = multiply(*tensors)
        assert got.is_contiguous()
        assert_matches(got, exact_product(a, b, bias, dtype), rtol=0, atol=0)


def test_out_may_be_empty_strided_or_an_operands_memory():
    a, b = Factor(4, 16, LINE), Factor(16, 16, LINE)
    _, tensors = first_operator(a, b, None, None)
    shared = put(torch.zeros(4, 16))
    shared[:, :1] = tensors[2]
    tensors[2] = shared[:, :1]
    for out in (put(torch.zeros(0)), put(torch.zeros(16, 8)).T[::2], shared):
        assert torch._scaled_mm(*tensors, out_dtype=torch.float32, out=out) is out
        assert_matches(out, exact_product(a, b, None, torch.float32), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_only_a_float8_result_is_multiplied_by_its_scale_and_it_saturates(dtype):
    a, b = Factor(16, 32, WHOLE, dtype), Factor(16, 32, WHOLE)
    _, tensors = first_operator(a, b, None, None)
    exact, most = exact_product(a, b, None, torch.float32), torch.finfo(dtype).max
    scale = 2.0 ** math.ceil(math.log2(2 * most / exact.abs().max()))
    options = {"scale_result": put(torch.tensor(scale))}
    with on_the_device(HAS_CASTS):
        got = torch._scaled_mm(*tensors, **options)
    assert got.dtype == dtype
    assert torch.equal(got.cpu().float(), (exact * scale).clamp(-most, most).to(dtype).float())
    assert_matches(torch._scaled_mm(*tensors, **options, out_dtype=torch.float32), exact)


def test_scales_may_be_mixed_or_on_the_cpu_and_nan_spreads():
    a, b = Factor(4, 144, PIECE), Factor(16, 144, WHOLE)
    a.matrix.view(torch.uint8)[1, 130], a.exact[1, 130] = 0x7F, math.nan
    multiply, tensors = first_operator(a, b, None, torch.float16)
    got = multiply(*tensors[:3], b.scales.reshape(()))
    assert_matches(got, exact_product(a, b, None, torch.float16), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 16), (4, 0, 16), (4, 16, 0)])
def test_a_product_with_nothing_to_add(m, n, k):
    a, b, bias = torch.zeros(m, k).to(E4M3), torch.zeros(k, n).to(E4M3), torch.randn(n).half()
    tensors = map(put, (a, b, torch.ones(m, 1), torch.ones(1, n), bias))
    with on_the_device(HAS_FLOAT8):
        got = torch._scaled_mm(*tensors, out_dtype=torch.float16)
    assert_matches(got, bias.expand(m, n), rtol=0, atol=0)


def test_a_wrong_call_says_what_is_wanted():
    a, b = put(torch.zeros(4, 256)).to(E4M3), put(torch.zeros(256, 16)).to(E4M3)
    one, kinds = put(torch.ones(())), F.ScalingType
    for arguments, options, complaint in (
        ((a, a, one, one), {}, r"shapes \[4, 256\] and \[4, 256\] are not those of matrices"),
        ((a.float(), b, one, one), {}, "must be float8, but one is Float"),
        ((a, b, one.half(), one), {}, "scales must be float32, but are Half and Float"),
        ((a, b, one.expand(4), one), {}, r"scale_a has the shape \[4\].* \[4, 1\] and \[1, 16\]"),
        ((a, b, one, one), {"bias": one}, "bias must be 16 floats"),
        ((a, b, one, one), {"scale_result": one.expand(2)}, "must be one float32"),
        ((a, b, one, one), {"out_dtype": torch.half, "out": one.clone()}, "`out` is Float"),
    ):
        with pytest.raises(RuntimeError, match=complaint):
            torch._scaled_mm(*arguments, **options)
    with pytest.raises(ValueError, match=r"scale_b .*\b4, 1\b|scale_b .*4 x 1"):
        F.scaled_mm(
            a, b, one.expand(4, 2), kinds.BlockWise1x128, one.expand(2, 1), kinds.BlockWise128x128
        )


@pytest.mark.parametrize("by_row", [False, True], ids=["by tensor", "by row"])
def test_a_linear_layer_trains(by_row):
    with on_the_device(HAS_CASTS and (PORTABLE or ON_CUDA)):
        got = float8.train("tenon", by_row)
    float8.assert_trains_like_float64(got, by_row)
