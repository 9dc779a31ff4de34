"""The portable kernels at sizes and values that the conformance tool does not reach.

Run it with TENON_OPENCL_GROUP_SIZE=256 too, which takes the paths that a GPU does.
"""

import concurrent.futures
import math

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import PORTABLE, gradients, only_on_the_driver
from tests.support import DRIVERS, put, run_python

pytestmark = pytest.mark.skipif(
    not PORTABLE, reason="needs a driver that compiles; test_other_drivers.py runs it on OpenCL"
)
sweep = pytest.mark.sweep


@pytest.fixture(autouse=True)
def _stays_on_the_device():
    with only_on_the_driver():
        yield


def assert_near(got, want, error):
    """Within `error` of the largest value."""
    scale = want.abs().max().item()
    torch.testing.assert_close(got.cpu().double(), want.double(), rtol=0, atol=error * scale)


def assert_like_float64(function, *inputs, error=3e-6):
    """The result and the gradients."""
    outcomes = []
    for convert in (put, torch.Tensor.double):
        leaves = [convert(x).requires_grad_() for x in inputs]
        result = function(*leaves)
        outcomes.append([result.detach(), *gradients(result, leaves)])
    for got, want in zip(*outcomes, strict=True):
        assert_near(got, want, error)


# ---- Sums


@pytest.mark.parametrize("count", [3_000_000, pytest.param(10**8, marks=sweep)])
@pytest.mark.parametrize("shape", [(-1, 1), (-1, 3), (-1, 30)])
def test_a_long_sum_keeps_its_digits(count, shape):
    x = torch.rand(count // 30 * 30).view(shape)
    assert_near(put(x).sum(0), x.sum(0, dtype=torch.float64), 1e-6)


@pytest.mark.parametrize("count", [300_000, pytest.param(10**8, marks=sweep)])
def test_a_long_running_sum_keeps_its_digits(count):
    x = torch.rand(count)
    assert_near(put(x).cumsum(0), x.cumsum(0, dtype=torch.float64), 2e-6)


@pytest.mark.parametrize("count", [300_000, pytest.param(3 * 10**7, marks=sweep)])
def test_many_additions_to_one_index_keep_their_digits(count):
    x, index = torch.rand(count), (torch.arange(count) % 100 == 0).long()
    got = torch.zeros(2, device="tenon").index_add(0, put(index), put(x))
    assert_near(got, torch.zeros(2).double().index_add(0, index, x.double()), 1e-5)


@pytest.mark.parametrize("shape", [(2, 150_000), (5000, 40)])
def test_the_first_of_equal_extremes_wins_across_parts(shape):
    x = torch.randint(1000, shape).float()
    x[-1, -1] = math.nan
    for dim in (0, 1):
        assert torch.equal(put(x).argmax(dim).cpu(), x.argmax(dim))


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 10**6, 1), (1, 40_000, 20), (3, 10**6, 2), (70, 3001, 131)]
)
def test_a_deep_product_keeps_its_digits(m, k, n):
    a, b, bias = torch.rand(m, k), torch.rand(k, n), torch.rand(m, n) * k
    got = put(bias).addmm_(put(a), put(b), alpha=2, beta=0.5)
    assert_near(got, bias.double().addmm(a.double(), b.double(), alpha=2, beta=0.5), 2e-6)


def test_norms_of_many_tensors():
    tensors = [torch.randn(size) for size in [*range(0, 3000, 30), 300_000]]
    got = torch.stack(torch._foreach_norm([put(x) for x in tensors]))
    want = torch.stack([x.double().norm() for x in tensors])
    torch.testing.assert_close(got.cpu().double(), want, rtol=1e-6, atol=0)


# ---- Shapes


def test_sixteen_dimensions_that_do_not_merge():
    x, y = torch.randn([2] * 16), torch.randn([2] * 16)
    backwards, odd = list(range(15, -1, -1)), list(range(1, 16, 2))
    got = (put(x) + put(y).permute(backwards)).sum(odd)
    assert_near(got, (x.double() + y.permute(backwards)).sum(odd), 1e-6)


def test_sums_of_no_terms():
    a, b = put(torch.ones(400, 0)), put(torch.ones(0, 400))
    assert torch.equal((a @ b).cpu(), torch.zeros(400, 400))
    assert torch.equal(a.sum(1).cpu(), torch.zeros(400))


@pytest.mark.parametrize("k", [1, 17, 1500, 5003])
def test_a_long_sort_is_stable(k):
    x = torch.randint(50, (2, 5003)).float()
    values, order = x.sort(stable=True, descending=True)
    assert torch.equal(put(x).sort(stable=True, descending=True)[1].cpu(), order)
    assert torch.equal(put(x).topk(k)[0].cpu(), values[:, :k])


@sweep
def test_more_terms_than_32_bits_count():
    rows = 2**20 + 3
    x = put(torch.arange(4096).to(torch.uint8)).expand(rows, 4096)
    assert x.sum().item() == rows * 16 * sum(range(256))


@sweep
def test_offsets_past_31_bits():
    count = 2**31 + 4096
    if torch.tenon.get_device_properties().max_allocation < count:
        pytest.skip("the device has no buffer of over 2 GiB")
    x = torch.full((count,), 1, dtype=torch.uint8, device="tenon")
    last = put(torch.tensor([count - 5]))
    x[last] = 7
    x.add_(1)
    assert x.argmax().item() == count - 5
    assert x[last].item() == 8
    assert x[123 :: 2**30].tolist() == [2, 2, 2]
    torch._foreach_add_([x], 1)
    assert x[-6:-3].tolist() == [3, 9, 3]


# ---- Rows, which a GPU takes in one launch, in batches of loads

ROWS = [(700, 3), (41, 65), (9, 2048), (5, 2049), (3, 50257)]


@pytest.mark.parametrize("shape", ROWS)
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_of_rows_that_are_not_aligned(function, shape):
    x = 4 * torch.randn(shape[0], shape[1] + 1)
    assert_like_float64(lambda t: function(t[:, 1:], 1), x, error=1e-5)


@pytest.mark.parametrize("shape", ROWS[1:])
def test_norms_of_rows(shape):
    x, weight, bias = 3 + torch.randn(shape), torch.randn(shape[1]), torch.randn(shape[1])
    assert_like_float64(lambda t, w, b: F.layer_norm(t, shape[1:], w, b), x, weight, bias)
    assert_like_float64(lambda t, w: F.rms_norm(t, shape[1:], w, 1e-5), x, weight)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_norms_of_images(order):
    x = (3 + torch.randn(7, 12, 33, 31)).contiguous(memory_format=order)
    weight, bias = torch.randn(2, 12)
    norms = [
        lambda t, w, b: F.batch_norm(t, None, None, w, b, training=True),
        lambda t, w, b: F.group_norm(t, 3, w, b),
    ]
    for norm in norms:
        assert_like_float64(norm, x, weight, bias, error=1e-5)


def test_a_row_that_is_not_finite_spoils_no_other():
    x = torch.randn(70, 100)
    x[0], x[3, 0], x[5, 99], x[8, :60] = -math.inf, math.inf, math.nan, -math.inf
    torch.testing.assert_close(
        put(x).softmax(1).cpu(), x.double().softmax(1).float(), equal_nan=True
    )


@pytest.mark.parametrize("count", [2048, 2049, 4095, 70_001])
def test_an_update_in_place_reaches_each_element_once(count):
    x, mask = torch.arange(count + 1.0), torch.arange(count) % 3 == 0
    ours, listed = put(x), [put(x)]
    ours[:count].add_(1).masked_fill_(put(mask), -1)
    torch._foreach_add_(listed, 1)
    assert torch.equal(ours.cpu(), torch.cat([(x[:count] + 1).masked_fill(mask, -1), x[count:]]))
    assert torch.equal(listed[0].cpu(), x + 1)


# ---- Convolution and attention

CONVOLUTIONS = {
    "strided": (F.conv2d, (3, 20, 23, 19), (70, 20, 3, 3), {"stride": 2, "padding": 1}),
    "deep": (F.conv1d, (4, 3, 9000), (5, 3, 4), {"padding": 3, "dilation": 2}),
    "depthwise": (F.conv2d, (3, 12, 50, 47), (12, 1, 5, 3), {"padding": (2, 1), "groups": 12}),
    "transposed": (
        F.conv_transpose2d,
        (2, 12, 21, 25),
        (12, 9, 4, 3),
        {"stride": (2, 3), "padding": 1, "output_padding": 1, "dilation": (2, 1), "groups": 2},
    ),
    "transposed with gaps": (
        F.conv_transpose1d,
        (2, 8, 9000),
        (8, 1, 2),
        {"stride": 3, "groups": 8},
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_of_many_tiles(name):
    function, image, weight, options = CONVOLUTIONS[name]
    x, w = torch.randn(image), torch.randn(weight)
    bias = torch.randn(function(x, w, **options).size(1))
    assert_like_float64(lambda *inputs: function(*inputs, **options), x, w, bias, error=2e-5)


@pytest.mark.parametrize(
    ("queries", "keys", "causal"),
    [(300, 1100, False), (300, 1100, True), (1100, 700, True), (1, 9000, False)],
)
def test_attention_over_several_blocks(queries, keys, causal):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)

    key, value = torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)
    assert_like_float64(attend, torch.randn(2, 4, queries, 8), key, value, error=2e-5)


def test_attention_with_rows_that_are_all_masked():
    mask = torch.zeros(300, 1100).masked_fill(torch.rand(300, 1100) < 0.5, -math.inf)
    mask[[0, 200]] = -math.inf
    inputs = [torch.randn(1, 4, length, 8) for length in (300, 1100, 1100)]

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, mask.to(query))

    assert_like_float64(attend, *inputs, error=2e-5)
    mask[[1, 299]] = torch.finfo().min
    assert_near(attend(*map(put, inputs)), attend(*(x.double() for x in inputs)), 2e-5)


@sweep
def test_long_attention_takes_linear_memory():
    length = 16384
    inputs = [torch.randn(1, 1, length, 8) for _ in range(3)]
    torch.tenon.reset_peak_memory_stats()
    before = torch.tenon.memory_allocated()
    assert_like_float64(
        lambda *each: F.scaled_dot_product_attention(*each, is_causal=True), *inputs, error=2e-5
    )
    assert torch.tenon.max_memory_allocated() - before < 2048 * length


# ---- Arithmetic


def test_exp_is_accurate_over_its_whole_range():
    x = torch.cat([torch.linspace(-87, 88.7, 200_000), torch.tensor([-math.inf, -200, math.nan])])
    want = x.double().exp()
    torch.testing.assert_close(
        put(x).exp().cpu().double(), want, rtol=3 * 2**-23, atol=1e-45, equal_nan=True
    )
    assert put(torch.tensor([88.73, 1e30, math.inf])).exp().tolist() == [math.inf] * 3


def test_gelu_keeps_its_digits_in_the_tail():
    x = torch.linspace(-12, 12, 200_000)
    want = x.double() * torch.erfc(x.double() * -math.sqrt(0.5)) / 2
    torch.testing.assert_close(F.gelu(put(x)).cpu().double(), want, rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.AdamW, {"betas": (0.0, 0.0)}),
        (torch.optim.Adam, {"betas": (0.9, 0.9999), "amsgrad": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_fused_steps_of_hundreds_of_parameters(optimizer, options):
    shapes = [(size % 37,) for size in range(300)] + [(), (130, 300)]
    starts = [torch.randn(shape).to(torch.bfloat16).float() for shape in shapes]
    ours = [put(x.bfloat16() if i % 5 == 1 else x) for i, x in enumerate(starts)]
    theirs = [x.double() for x in starts]
    fused = optimizer(ours, lr=put(torch.tensor(0.125)), fused=True, **options)
    plain = optimizer(theirs, lr=0.125, **options)
    for _ in range(2):
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = (torch.rand(other.shape) + 1).bfloat16().double()
            mine.grad = put(other.grad.to(mine.dtype))
        fused.step()
        plain.step()
    for mine, other in zip(ours, theirs, strict=True):
        error = 2e-2 if mine.dtype == torch.bfloat16 else 1e-6
        torch.testing.assert_close(mine.cpu().double(), other, rtol=error, atol=error)


@sweep
def test_the_random_stream_is_that_of_sim(tmp_path):
    draw = f"""
        import torch, torch_tenon
        torch.manual_seed(2**40 + 5)
        new = lambda dtype=torch.float32: torch.empty(1001, 33, dtype=dtype, device="tenon")
        exact = [new().uniform_(), new().t().bernoulli_(0.3), new(torch.bfloat16).uniform_()]
        torch.save([x.cpu() for x in (*exact, new().normal_())], "{tmp_path}/" + NAME)
    """
    for name in ("opencl", "sim2"):
        run_python(draw.replace("NAME", repr(name)), **DRIVERS[name])
    ours, theirs = (torch.load(tmp_path / name) for name in ("opencl", "sim2"))
    torch.testing.assert_close(ours[:3], theirs[:3], rtol=0, atol=0)
    torch.testing.assert_close(ours[3], theirs[3])


# ---- Bad indices


def look_up(index):
    return torch.ones(10, device="tenon").gather(0, torch.full((1,), index, device="tenon"))


def test_a_bad_index_does_not_hide_a_later_one():
    look_up(11)
    between = torch.tenon.current_stream().record_event()
    later = look_up(12)
    with pytest.raises(IndexError, match="index 11 "):
        between.synchronize()
    with pytest.raises(IndexError, match="index 12 "):
        later.cpu()
    assert look_up(3).item() == 1


def test_a_wait_does_not_report_a_bad_index_that_it_does_not_cover():
    look_up(3)
    before = torch.tenon.current_stream().record_event()
    look_up(11)
    before.synchronize()
    with pytest.raises(IndexError, match="index 11 "):
        torch.tenon.synchronize()


@pytest.mark.parametrize("bad", [[0], [700], [1499], range(20, 1500)])
def test_the_first_bad_index_of_many_calls_is_reported_once(bad):
    table, indices = put(torch.ones(10)), torch.zeros(1500, 1, dtype=torch.int64)
    indices[list(bad), 0] = torch.tensor(bad) + 10
    for index in put(indices):
        table.gather(0, index)
    with pytest.raises(IndexError, match=f"index {bad[0] + 10} "):
        torch.tenon.synchronize()
    assert look_up(3).item() == 1


def test_each_stream_reports_its_own_bad_indices():
    def work(first):
        with torch.tenon.stream(torch.tenon.Stream()):
            for index in range(first, first + 20):
                with pytest.raises(IndexError, match=f"index {index} "):
                    look_up(index).item()
                assert look_up(3).item() == 1

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(work, (100, 200, 300)))


@pytest.mark.parametrize("count", [1, 1000])
def test_tanh_reaches_one(count):
    x = torch.tensor([-torch.inf, -1e4, -10, 10, torch.inf]).repeat(count)
    assert torch.equal(x.to("tenon").tanh().cpu(), x.sign())
