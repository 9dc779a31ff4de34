"""Matrix products in every layout, against float64 on the CPU."""

import random

import pytest
import torch

from tests.support import assert_matches, once, put, ramp, run_python

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float64: 1e-12}


def laid_out(draw, dtype, *shape):
    """One tensor on the CPU and on the device, with random order, steps, offset and broadcasts."""
    order = draw.sample(range(len(shape)), len(shape))
    steps = [draw.choice([1, 1, 2]) for _ in shape]
    stored = [draw.choice([size] * 5 + [1]) for size in shape]
    base = torch.randn([stored[d] * steps[d] + 1 for d in order]).to(dtype)
    picks = tuple(slice(1, None, step) for step in steps)
    back = [order.index(d) for d in range(len(shape))]
    return [each.permute(back)[picks].expand(shape) for each in (base.double(), put(base))]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_layouts(dtype, seed):
    draw = random.Random(seed)
    batch, m, n, k = draw.randint(1, 3), *(draw.choice([1, 2, 7, 33, 70]) for _ in range(3))
    a, b = laid_out(draw, dtype, batch, m, k), laid_out(draw, dtype, batch, k, n)
    bias = laid_out(draw, dtype, *[batch, m, n][draw.randint(0, 2) :])
    factors = {"alpha": draw.choice([1, -0.5]), "beta": draw.choice([0, 1, 2])}
    for op in (
        lambda a, b, bias: torch.bmm(a, b),
        lambda a, b, bias: torch.mm(a[0], b[0]),
        lambda a, b, bias: torch.baddbmm(bias, a, b, **factors),
        lambda a, b, bias: bias.expand(batch, m, n)[0].clone().addmm_(a[0], b[0], **factors),
        lambda a, b, bias: torch.mm(a[0], b[0], out=a.new_empty(n, 2 * m).t()[::2]),
    ):
        got, want = op(a[1], b[1], bias[1]), op(a[0], b[0], bias[0])
        assert got.dtype == dtype
        assert_matches(got.double(), want, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "n", "k"), [(20, 1152, 300), (1152, 128, 70), (256, 128, 256)])
def test_pitches_that_collide_in_the_cache(m, n, k, dtype, threads):
    # Small integers make every sum exact in float32.
    a, b, bias = (torch.randint(-3, 4, shape).float() for shape in [(k, m), (k, n), (m, n)])
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        got = torch.addmm(
            put(bias).to(dtype), put(a).to(dtype).t(), put(b).to(dtype), beta=2, alpha=-1
        )
    finally:
        torch.set_num_threads(before)
    assert_matches(got, (2 * bias - a.t() @ b).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "n", "k"), [(64, 1030, 259), (130, 67, 517), (600, 18, 128)])
def test_a_transposed_weight_with_ragged_edges(m, n, k, dtype):
    x, weight = (torch.randint(-3, 4, shape).float() for shape in [(m, k), (n, k)])
    got = put(x).to(dtype) @ put(weight).to(dtype).t()
    assert_matches(got, (x @ weight.t()).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(101, 20, 21, 19), (5, 130, 70, 33), (1, 70, 600, 40)])
def test_threads_share_out_matrices_and_their_parts(shape, threads):
    batch, m, n, k = shape
    a, b = (torch.randint(-3, 4, (batch, *sides)).double() for sides in [(m, k), (k, n)])
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        got = put(a.float()) @ put(b.float())
    finally:
        torch.set_num_threads(before)
    assert_matches(got.double(), a @ b, rtol=0, atol=0)


@once
@pytest.mark.parametrize("isa", ["SSE41", "AVX"])
def test_processors_without_avx2(isa):
    code = """
        import torch, torch_tenon, torch.nn.functional as F
        a, b = (torch.randint(-3, 4, (rows, 600)).double() for rows in (70, 530))
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            got = a.to("tenon", dtype) @ b.to("tenon", dtype).t()
            assert got.cpu().equal((a @ b.t()).to(dtype))
        heads, sides = torch.randn(3, 1, 2, 70, 20), []
        for x in (heads.double().requires_grad_(), heads.to("tenon").requires_grad_()):
            out = F.scaled_dot_product_attention(*x, is_causal=True)
            sides.append([out.cpu().float(), torch.autograd.grad(out, x, out)[0].cpu().float()])
        torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)
    """
    run_python(code, ONEDNN_MAX_CPU_ISA=isa)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_accumulate_in_float32(dtype):
    ones = torch.ones(32, 4096, dtype=dtype, device="tenon")
    assert (ones @ ones.t()).unique().tolist() == [4096]


def test_a_zero_beta_ignores_nan():
    nan = torch.full((2, 2), torch.nan, device="tenon")
    x = ramp(2, 2)
    assert_matches(torch.addmm(nan, put(x), put(x), beta=0), x @ x)
    assert_matches(torch.mm(put(x), put(x), out=nan), x @ x)


def test_an_empty_inner_dimension_gives_the_bias():
    a, b = put(torch.empty(2, 0)), put(torch.empty(0, 3))
    assert_matches(torch.addmm(put(ramp(3)), a, b, beta=2), 2 * ramp(3).expand(2, 3))


def test_bad_arguments_get_atens_errors():
    x = put(ramp(2, 3))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.mm(x, x, out=put(torch.empty(2, 3)))
    with pytest.raises(RuntimeError, match="same dtype"):
        x @ x.t().double()
