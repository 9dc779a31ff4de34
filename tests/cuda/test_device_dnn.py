"""Attention and convolution on cuDNN, against float64. Runs with TENON_DRIVER=cuda.

Each kind of attention makes cuDNN compile two kernels, so one case covers as much as it can.
"""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from tests.ops.attention import assert_all_close, attend_where, band, with_gradients
from tests.ops.compare import only_on_the_driver
from tests.ops.test_attention_varlen import blocks, exact, starts
from tests.support import DRIVER, ON_CUDA, put

pytestmark = pytest.mark.skipif(not ON_CUDA, reason="needs TENON_DRIVER=cuda")
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)

WIDTH = 64 if DRIVER == "cuda" else 16
attention = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@contextlib.contextmanager
def on_route(route="driver"):
    with only_on_the_driver():
        yield
    rows = [row for row in torch.tenon.op_stats() if "attention" in row.op or "conv" in row.op]
    assert {"portable" if row.portable else row.route for row in rows} == {route}


def inputs_of(batch, heads, groups, queries, keys, dtype=torch.bfloat16, width=WIDTH):
    """By position, as a projection leaves them."""
    shapes = [(batch, queries, heads, width)] + 2 * [(batch, keys, groups, width)]
    return [torch.randn(shape).to(dtype).transpose(1, 2) for shape in shapes]


def check(function, reference, inputs, route="driver"):
    want = with_gradients(reference, [each.double() for each in inputs])
    with on_route(route):
        torch.manual_seed(1)
        got = with_gradients(function, map(put, inputs))
    assert_all_close(got, want)


def only(allowed, **options):
    return lambda *inputs: attend_where(*inputs, allowed, **options)[0]


def dropout_factors(*scores, p):
    torch.manual_seed(1)
    return (F.dropout(torch.ones(scores, device="tenon"), p).cpu() != 0).double() / (1 - p)


def left_padded(lengths, queries, keys):
    """A causal mask in which the padding's own queries see nothing."""
    real = torch.arange(keys) >= keys - torch.tensor(lengths)[:, None]
    return band(queries, keys, -1, 0) & real[:, None, None]


@pytest.mark.parametrize(
    ("length", "dtype"), [(256, torch.float16), (200, torch.bfloat16)], ids=str
)
def test_a_padded_batch(length, dtype):
    allowed = left_padded([length, 3, length - 140], length, length)
    inputs = inputs_of(3, 4, 2, length, length, dtype)
    check(lambda *x: attention(*x, put(allowed)), only(allowed), inputs)
    hidden = torch.zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, -torch.inf)
    with on_route():
        out, logsumexp = fused(*map(put, inputs), attn_mask=put(hidden))
    want = attend_where(*[each.double() for each in inputs], allowed)[1].nan_to_num(posinf=0)
    torch.testing.assert_close(logsumexp.cpu().double(), want, rtol=0, atol=1e-3)
    assert not out[1, :, :-3].any()


def test_the_lowest_finite_number_hides_keys_and_spoils_nothing():
    allowed = left_padded([200, 3, 60], 200, 200)
    mask = torch.zeros(allowed.shape, dtype=torch.bfloat16)
    mask.masked_fill_(~allowed, torch.finfo(mask.dtype).min)
    used = allowed.any(-1, keepdim=True)
    inputs = inputs_of(3, 4, 2, 200, 200)
    check(lambda *x: attention(*x, put(mask)) * put(used), only(allowed), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, sweep(torch.float16)], ids=str)
def test_a_bias_of_each_head_that_is_far_from_zero(dtype):
    bias = 3 * torch.randn(1, 4, 1, 192) + torch.tensor([0, -200, -20000, 20000]).view(4, 1, 1)
    bias = bias.to(dtype)

    def reference(query, key, value):
        return (query @ key.mT / WIDTH**0.5 + bias).softmax(-1) @ value

    inputs = inputs_of(2, 4, 4, 70, 192, torch.float16)
    check(lambda *x: attention(*x, put(bias)), reference, inputs)


@pytest.mark.parametrize(("queries", "keys"), [(70, 190), sweep(1, 190), sweep(128, 256)])
def test_a_lower_right_mask(queries, keys):
    mask, inputs = causal_lower_right(queries, keys), inputs_of(2, 4, 2, queries, keys)
    check(lambda *x: attention(*x, mask), only(band(queries, keys, -1, 0)), inputs)


@pytest.mark.parametrize(("queries", "keys"), [sweep(150, 150), sweep(60, 150), sweep(256, 128)])
def test_a_causal_mask_on_tensors_that_lie_head_by_head(queries, keys):
    inputs = [each.contiguous() for each in inputs_of(2, 4, 2, queries, keys)]
    allowed = torch.ones(queries, keys, dtype=torch.bool).tril()
    check(lambda *x: attention(*x, is_causal=True), only(allowed), inputs)


@pytest.mark.parametrize("masked", [False, True])
def test_decoding(masked):
    """What lies past the keys in a cache must not be read."""
    query, *cache = inputs_of(3, 4, 2, 1, 200)
    for keys in (129, 130, 199):
        allowed = left_padded([keys, 1, 70] if masked else [keys] * 3, 1, keys)
        used = [each[:, :, :keys].contiguous() for each in cache]
        want = attend_where(query.double(), *[each.double() for each in used], allowed)[0]
        spoiled = [put(F.pad(each, (0, 0, 0, 9), value=torch.nan))[:, :, :keys] for each in used]
        for key, value in (map(put, used), spoiled):
            with on_route():
                got = attention(put(query), key, value, put(allowed) if masked else None)
            assert_all_close([got], [want])


@pytest.mark.parametrize("kind", ["padded", sweep("causal"), sweep("lower right")])
def test_dropout_keeps_the_weights_that_the_math_backend_keeps(kind):
    queries, keys = {"padded": (131, 131), "causal": (128, 128), "lower right": (50, 131)}[kind]
    allowed = band(queries, keys, -1, 0)
    if kind == "padded":
        allowed = torch.arange(keys) < torch.tensor([keys, 9]).view(2, 1, 1, 1)
    options = {
        "padded": {"attn_mask": put(allowed)},
        "causal": {"is_causal": True},
        "lower right": {"attn_mask": causal_lower_right(queries, keys)},
    }[kind]
    reference = only(allowed, factors=dropout_factors(2, 4, queries, keys, p=0.3))
    inputs = inputs_of(2, 4, 2, queries, keys)
    check(functools.partial(attention, dropout_p=0.3, **options), reference, inputs)


@pytest.mark.sweep
def test_dropout_whose_mask_is_made_in_parts():
    """The scores are too many for the CPU, so the reference is the math backend in float32."""
    length = 4000 if DRIVER == "cuda" else 390
    inputs = [put(each) for each in inputs_of(2, 12, 6, length, length)]
    attend = functools.partial(attention, dropout_p=0.2, is_causal=True)
    with sdpa_kernel(SDPBackend.MATH):
        torch.manual_seed(1)
        want = with_gradients(attend, [each.float() for each in inputs])
    with on_route():
        torch.manual_seed(1)
        assert_all_close(with_gradients(attend, inputs), want)


def packed(queries, keys, window, p=0.0):
    ends = starts(queries), starts(keys), max(queries), max(keys)
    limits = {"window_size_left": window[0], "window_size_right": window[1]}
    operator = torch.ops.aten._flash_attention_forward
    return lambda *x: operator(*x, *ends, p, False, False, **limits)[0]


@pytest.mark.parametrize(
    ("window", "p"), [((20, 3), 0), sweep((-1, -1), 0), sweep((9, -1), 0), sweep((-1, 0), 0.3)]
)
def test_packed_sequences(window, p):
    """Some are empty on one side, and in one the first queries see nothing."""
    queries, keys = [5, 150, 1, 90, 4, 0, 130, 9, 33], [0, 150, 40, 7, 0, 6, 131, 200, 1]
    inputs = [each[0].transpose(0, 1) for each in inputs_of(1, 4, 2, sum(queries), sum(keys))]
    allowed = blocks(queries, keys, window)
    factors = dropout_factors(4, *allowed.shape, p=p)
    check(
        packed(queries, keys, window, p), lambda *x: exact(*x, allowed, factors=factors)[0], inputs
    )


@pytest.mark.sweep
def test_more_sequences_than_one_frame_holds():
    lengths = [300] + [1 + n % 3 for n in range(150)]
    inputs = [each[0].transpose(0, 1) for each in inputs_of(1, 2, 1, *[sum(lengths)] * 2)]
    allowed = blocks(lengths, lengths, (-1, 0))
    check(packed(lengths, lengths, (-1, 0)), lambda *x: exact(*x, allowed)[0], inputs)


@pytest.mark.parametrize(
    ("dtype", "width", "groups"),
    [(torch.float32, 16, 2), (torch.bfloat16, 20, 4), sweep(torch.float64, 8, 2)],
    ids=str,
)
def test_what_cudnn_is_not_meant_for_is_counted_as_portable(dtype, width, groups):
    allowed = left_padded([130, 20], 130, 130)
    inputs = inputs_of(2, 4, groups, 130, 130, dtype, width)
    check(lambda *x: attention(*x, put(allowed)), only(allowed), inputs, "portable")


def test_portable_attention_multiplies_with_cublaslt():
    """Only the driver's matmul rounds to TF32."""
    inputs = inputs_of(2, 4, 2, 128, 128, torch.float32)
    want = attention(*[each.double() for each in inputs])

    def error(precision):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            with on_route("portable"):
                return (attention(*map(put, inputs)).cpu() - want).abs().max()
        finally:
            torch.set_float32_matmul_precision(before)

    assert error("highest") < 1e-5 < error("high") < 1e-2


def convolution(function, *shapes, **options):
    return functools.partial(function, **options), shapes


CONVOLUTIONS = {
    "stem": convolution(F.conv2d, (2, 3, 20, 20), (16, 3, 7, 7), stride=2, padding=3),
    "biased": convolution(F.conv2d, (2, 16, 9, 9), (32, 16, 3, 3), (32,), padding=1),
    "pointwise": convolution(F.conv2d, (2, 16, 1, 1), (8, 16, 1, 1), (8,)),
    "grouped": convolution(F.conv2d, (2, 16, 9, 9), (16, 8, 3, 3), (16,), groups=2, dilation=2),
    "depthwise": convolution(F.conv2d, (2, 16, 9, 9), (16, 1, 3, 3), groups=16),
    "biased depthwise": convolution(F.conv2d, (2, 16, 9, 9), (16, 1, 7, 7), (16,), groups=16),
    "one dimension": convolution(F.conv1d, (2, 8, 30), (5, 8, 4), (5,), stride=3),
    "three dimensions": convolution(F.conv3d, (2, 8, 4, 5, 6), (8, 8, 2, 3, 3), (8,)),
    "transposed": convolution(
        F.conv_transpose2d, (2, 16, 5, 6), (16, 4, 3, 3), (8,), stride=2, output_padding=1, groups=2
    ),
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


@pytest.mark.parametrize("dtype", [torch.bfloat16, sweep(torch.float16), sweep(torch.float32)])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, layout, dtype):
    function, shapes = CONVOLUTIONS[name]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(function, function, [layout(torch.randn(shape).to(dtype)) for shape in shapes])


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("groups", [1, 2, 16])
def test_a_bias_is_added_before_the_result_is_rounded(groups, layout):
    """The sum is 257, which bfloat16 would round to 256."""
    weight = torch.zeros(16, 16 // groups, 3, 3)
    weight[:, 0, 0, :2] = torch.tensor([256.0, 1.0])
    inputs = torch.ones(2, 16, 9, 9), weight, torch.full((16,), -256.0)
    with on_route():
        out = F.conv2d(*[put(layout(each.bfloat16())) for each in inputs], groups=groups)
    assert (out.cpu() == 1).all()


@pytest.mark.parametrize("dtype", [torch.float32, sweep(torch.bfloat16)], ids=str)
def test_cudnns_setting_gives_a_convolution_the_same_bits_every_time(dtype):
    """A weight's gradient over many pixels is what cuDNN would sum with atomics."""
    inputs = [put(torch.randn(shape).to(dtype)) for shape in [(WIDTH, 8, 32, 32), (8, 8, 3, 3)]]
    runs = []
    with torch.backends.cudnn.flags(enabled=True, deterministic=True), on_route():
        for _ in range(4):
            runs.append(with_gradients(F.conv2d, inputs))
    torch.testing.assert_close(runs[1:], runs[:1] * 3, rtol=0, atol=0)


def test_float32_is_rounded_to_tf32_only_where_that_is_permitted():
    x, weight = torch.randn(8, 64, *[WIDTH // 2] * 2), torch.randn(64, 64, 3, 3)
    want = F.conv2d(x.double(), weight.double())

    def error(permitted):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=permitted), on_route():
            got = F.conv2d(put(channels_last(x)), put(channels_last(weight)))
        return (got.cpu() - want).abs().max() / want.abs().max()

    assert error(permitted=False) < 1e-5 < error(permitted=True) < 2e-3
