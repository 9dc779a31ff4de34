"""The host driver's fused kernels and the arithmetic short cut, against float64 on the CPU."""

import itertools
import operator
import random
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support import DRIVER, assert_matches, put, ramp, run_python

pytestmark = pytest.mark.skipif(DRIVER != "host", reason="tests the host driver's own kernels")
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@pytest.fixture(params=[1, 3])
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_kernel_matches(function, inputs, dtype, op):
    """Results and gradients are within `dtype`'s rounding of their largest element."""
    inputs = [x.to(dtype) for x in inputs]
    sides = []
    torch.tenon.reset_op_stats()
    for make in (put, torch.Tensor.double):
        leaves = [make(x).requires_grad_() for x in inputs]
        out = function(*leaves)
        seed = make((ramp(*out.shape) * 0.7).sin().to(dtype))
        sides.append([out, *torch.autograd.grad(out, leaves, seed)])
    routes = [row.route for row in torch.tenon.op_stats() if op in row.op]
    assert routes == ["driver", "driver"]
    for got, want in zip(*sides, strict=True):
        assert got.dtype == dtype
        assert_matches(
            got.double(), want, rtol=0, atol=TOLERANCE[dtype] * (1 + want.abs().max().item())
        )


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(1, 2), (3, 7), (2, 150, 259), (5, 3000)])
def test_norms(dtype, shape):
    x, weight, bias = torch.randn(*shape) * 2 + 1, torch.randn(shape[-1]), torch.randn(shape[-1])
    size = shape[-1:]
    assert_kernel_matches(lambda *a: F.rms_norm(a[0], size, a[1], 1e-3), [x, weight], dtype, "norm")
    assert_kernel_matches(
        lambda x: F.rms_norm(x.mT.contiguous().mT, size, eps=1e-3), [x], dtype, "norm"
    )
    assert_kernel_matches(
        lambda *a: F.layer_norm(a[0], size, *a[1:]), [x, weight, bias], dtype, "norm"
    )


@pytest.mark.parametrize("value", [0.1, 819.2])
def test_layer_norm_of_a_constant_row_is_zero(value):
    got = F.layer_norm(put(torch.full((2, 1024), value)), (1024,), eps=1e-12)
    assert_matches(got, torch.zeros(2, 1024), rtol=0, atol=0)


def test_layer_norm_keeps_a_small_spread_about_a_large_mean():
    x = 1000 + torch.randn(4, 777)
    assert_matches(
        F.layer_norm(put(x), (777,)).double(), F.layer_norm(x.double(), (777,)), rtol=0, atol=3e-4
    )


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("seed", range(8))
def test_attention(dtype, seed):
    draw = random.Random(seed)
    batch, key_heads, group = (draw.randint(1, 2) for _ in range(3))
    queries, keys = draw.choice([16, 50, 131, 600]), draw.choice([1, 37, 200, 1100])
    width = draw.choice([1, 8, 20])
    shapes = [(batch, queries, key_heads * group, width), *[(batch, keys, key_heads, width)] * 2]
    causal, mask = seed % 2 == 1, None
    if seed % 4 == 0:
        mask = torch.rand(batch, 1, queries, keys) < 0.7
        mask[:, :, 3] = False  # A query that sees nothing.
        mask[:, :, 5, :600] = False  # One that sees nothing in the first tile.

    def attend(*inputs):
        given = None if mask is None else mask.to(inputs[0].device)
        heads = (x.transpose(1, 2) for x in inputs)
        return F.scaled_dot_product_attention(*heads, given, is_causal=causal, enable_gqa=True)

    assert_kernel_matches(attend, [torch.randn(*shape) for shape in shapes], dtype, "attention")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(2, 128, 3, 6, 64), (1, 1024, 3, 1, 128)])
def test_attention_at_real_sizes(shape, causal):
    def attend(packed):
        return F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), is_causal=causal)

    assert_kernel_matches(attend, [torch.randn(*shape)], torch.float32, "attention")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_shows_in_the_results(bad):
    query, key, value = torch.rand(3, 1, 1, 40, 8)
    query[0, 0, 7, 2] = bad
    out = F.scaled_dot_product_attention(put(query), put(key), put(value), is_causal=True)
    assert out.isnan().all(-1).flatten().nonzero().tolist() == [[7]]
    assert F.rms_norm(put(query), (8,)).isnan().any(-1).flatten().nonzero().tolist() == [[7]]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv"]
)
def test_arithmetic_has_the_cpus_bits_dtypes_strides_and_errors(name):
    """In 16 bits they are float32's, rounded once. The CPU would round a number beforehand."""

    def outcome(make, left, right):
        x, y = make(left), right(make)
        try:
            result = getattr(operator, name)(x, y)
        except RuntimeError as error:
            return str(error)
        values = result
        if make is torch.clone and result.dtype in (torch.bfloat16, torch.float16):
            wide = [torch.as_tensor(each).float() for each in (left, y)]
            values = getattr(operator, name.removeprefix("i"))(*wide).to(result.dtype)
        return result.dtype, result.stride(), values.tolist(), result is x

    matrix = ramp(3, 4).sin()
    lefts = [
        x.to(d)
        for x in (matrix, matrix.t().clone(), matrix[0, 0])
        for d in (*TOLERANCE, torch.long)
    ]
    rights = [
        lambda make: 0.3,
        lambda make: 7,
        lambda make: True,
        lambda make: torch.tensor(0.3, dtype=torch.float64),
        lambda make: make(torch.tensor(0.3, dtype=torch.float64)),
        lambda make: make(torch.tensor(0.3, dtype=torch.bfloat16)),
        lambda make: make(ramp(4).cos()),
        lambda make: make(ramp(2, 1, 1).half()),
        lambda make: make(ramp(2, 1, 1)),
    ]
    for left, right in itertools.product(lefts, rights):
        assert outcome(put, left, right) == outcome(torch.clone, left, right)


def test_backward_stays_on_the_calling_thread():
    seen, x = [], put(ramp(2)).requires_grad_()
    x.register_hook(lambda grad: seen.append(threading.get_ident()))
    x.sum().backward()
    assert seen == [threading.get_ident()]


@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3), (torch.float16, 1e-3)]
)
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(256, 768, 3072), (600, 1024, 530), (3, 2048, 1000)]
)
def test_a_linear_layer_at_real_sizes(tokens, inputs, outputs, dtype, rounding):
    shapes = [(tokens, inputs), (outputs, inputs), (outputs,), (tokens, outputs)]
    given = [torch.randn(shape).to(dtype) for shape in shapes]
    sides = []
    for make in (put, torch.Tensor.double):
        *leaves, seed = (make(each).requires_grad_() for each in given)
        out = F.linear(*leaves)
        sides.append([out, *torch.autograd.grad(out, leaves, seed)])
    for got, want in zip(*sides, strict=True):
        assert_matches(got.double(), want, rtol=rounding, atol=2e-5 * want.std().item())


FLAGS = Path("/proc/cpuinfo").read_text().split()
needs_avx2 = pytest.mark.skipif("avx2" not in FLAGS, reason="the driver convolves only with AVX2")


def check_convolution(dtype, seed):
    draw = random.Random(seed)
    inputs, outputs = draw.choice([32, 35, 70]), draw.choice([32, 41, 128])
    image = [(15, 5, 5), (2, 14, 9), (3, 21, 38)][seed % 3]
    padding = (seed % 3, draw.randint(0, 2))
    x, weight = torch.randn(image[0], inputs, *image[1:]), torch.randn(outputs, inputs, 3, 3)
    if seed % 2 == 1:
        x, weight = (each.to(memory_format=torch.channels_last) for each in (x, weight))

    def convolve(*given):
        return F.conv2d(*given, padding=padding)

    assert_kernel_matches(convolve, [x, weight, torch.randn(outputs)], dtype, "convolution")
    assert convolve(put(x), put(weight)).stride() == convolve(x, weight).stride()


@needs_avx2
@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("seed", range(6))
def test_convolution(seed):
    check_convolution(torch.float32, seed)


@needs_avx2
def test_16_bit_convolution_without_16_bit_instructions():
    code = """
        import itertools, torch, torch_tenon
        from tests.ops.test_host_layers import check_convolution

        dtypes = [torch.bfloat16, torch.float16]
        for threads, dtype, seed in itertools.product([1, 3], dtypes, range(6)):
            torch.set_num_threads(threads)
            torch.manual_seed(seed)
            check_convolution(dtype, seed)
    """
    run_python(code, ONEDNN_MAX_CPU_ISA="AVX2")


@pytest.mark.skipif("avx512_bf16" not in FLAGS, reason="needs bfloat16 instructions")
def test_16_bit_instructions_leave_the_convolution_to_aten():
    x, weight = torch.randn(2, 32, 12, 12).bfloat16(), torch.randn(32, 32, 3, 3).bfloat16()
    torch.tenon.reset_op_stats()
    got, want = torch.conv2d(put(x), put(weight)), torch.conv2d(x.double(), weight.double())
    assert not any(row.route == "driver" and "conv" in row.op for row in torch.tenon.op_stats())
    assert_matches(got.double(), want, rtol=2**-8, atol=1e-4)


@needs_avx2
@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize(("batch", "channels", "side"), [(2, 64, 56), (8, 512, 7)])
def test_convolution_of_small_integers_is_exact_at_resnets_sizes(batch, channels, side):
    shapes = [(batch, channels, side, side)] * 2 + [(channels, channels, 3, 3)]
    # None is zero, since ATen would take weights that look masked.
    given, sides = [torch.randint(-2, 2, shape) * 2.0 + 1 for shape in shapes], []
    for make in (put, torch.Tensor.double):
        seed, *leaves = (make(each).requires_grad_() for each in given)
        out = F.conv2d(*leaves, padding=1)
        sides.append([out, *torch.autograd.grad(out, leaves, seed)])
    for got, want in zip(*sides, strict=True):
        assert_matches(got.double(), want, rtol=0, atol=0)


def test_a_large_pixel_leaves_other_windows_bit_for_bit():
    x, weight = put(torch.randn(1, 32, 12, 12)), put(torch.randn(32, 32, 3, 3))
    before = F.conv2d(x, weight, padding=1)
    x[:, :, 5, 6] = 1e9
    changed = (F.conv2d(x, weight, padding=1) != before).any(1)[0].nonzero().tolist()
    assert changed == [[row, column] for row in (4, 5, 6) for column in (5, 6, 7)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("tap", range(9))
def test_a_masked_tap_hides_its_pixel_entirely(tap, layout):
    x, weight = put(torch.randn(1, 32, 12, 12)), torch.randn(32, 32, 3, 3)
    row, column = divmod(tap, 3)
    weight[:, :, row, column] = 0
    weight = put(weight).to(memory_format=layout)
    before = F.conv2d(x, weight)[:, :, 4, 4]
    x[:, :, 4 + row, 4 + column] = 1e9
    after = F.conv2d(x.requires_grad_(), weight)[:, :, 4, 4]
    after.sum().backward()
    assert torch.equal(after, before)
    assert not x.grad[:, :, 4 + row, 4 + column].any()


@pytest.mark.parametrize("channels", [slice(1), slice(None)], ids=["one channel", "all"])
def test_a_large_pixel_spoils_no_gradient_of_a_tap_that_never_covers_it(channels):
    x, seed, weight = (torch.randn(shape) for shape in [(2, 32, 12, 12)] * 2 + [(32, 32, 3, 3)])
    x[0, channels, -1, -1] = 1e8
    got, want = (
        torch.nn.grad.conv2d_weight(make(x), weight.shape, make(seed), padding=1)[:, :, 0, 0]
        for make in (put, torch.Tensor.double)
    )
    assert_matches(got.double(), want, rtol=0, atol=1e-3)


def test_winograd_can_be_switched_off():
    code = """
        import torch, torch_tenon

        x, weight = torch.randn(2, 32, 12, 12), torch.randn(32, 32, 3, 3)
        assert torch.equal(torch.conv2d(x.tenon(), weight.tenon()).cpu(), torch.conv2d(x, weight))
    """
    run_python(code, TENON_HOST_WINOGRAD="0")


@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 3e38])
@pytest.mark.parametrize("spoiled", range(3))
def test_convolution_keeps_infinities_and_huge_values(bad, spoiled):
    given = [torch.rand(shape) / 64 for shape in [(2, 32, 12, 12)] * 2 + [(32, 32, 3, 3)]]
    given[spoiled][-1, -1, 1, 1] = bad
    sides = []
    for make in (put, torch.Tensor.double):
        seed, *leaves = (make(each).requires_grad_() for each in given)
        out = F.conv2d(*leaves, padding=1)
        sides.append([out, *torch.autograd.grad(out, leaves, seed)])
    for got, want in zip(*sides, strict=True):
        assert_matches(got, want.float(), equal_nan=True)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("seed", range(30))
def test_max_pooling_picks_the_same_elements(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    window = [rng.randint(1, 4) for _ in range(2)]
    settings = {
        "kernel_size": window,
        "stride": rng.choice([None, 1, 2, (3, 2)]),
        "padding": [rng.randint(0, side // 2) for side in window],
        "ceil_mode": rng.random() < 0.5,
        "return_indices": True,
    }
    # Few distinct values make ties, which the first element must win.
    values = torch.tensor([-torch.inf] * 6 + [0.0, -0.0, 1, 2, torch.inf, torch.nan])
    shape = [2, 3, rng.randint(4, 9), rng.randint(16, 70)][rng.randint(0, 1) :]
    x = values[torch.randint(len(values), shape)]
    torch.tenon.reset_op_stats()
    for got, want in zip(*(F.max_pool2d(each, **settings) for each in (put(x), x)), strict=True):
        assert_matches(got, want, rtol=0, atol=0, equal_nan=True)
    assert [row.route for row in torch.tenon.op_stats() if "pool" in row.op] == ["driver"]
