"""Each kernel's operators give the CPU's values, strides and gradients with no staging."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import OnCpu, assert_like_cpu, needs_kernels, only_on_the_driver
from tests.support import put

pytestmark = needs_kernels

I = torch.tensor  # noqa: E741
TARGETS = I([2, 0, -100, 3, 2])


def attention(**options):
    return lambda *args: F.scaled_dot_product_attention(*args, **options)


def assigned(x, *where_and_what):
    x = x.clone()
    x[where_and_what[:-1]] = where_and_what[-1]
    return x


# A function, and its arguments. A list is the shape of a random tensor.
CASES = {
    "sum": (lambda x: x.sum((0, -1)), [2, 3, 4]),
    "sum of a transpose": (lambda x: x.mT.sum(1, keepdim=True), [2, 3, 4]),
    "sum as float64": (lambda x: x.sum(dtype=torch.float64), [5]),
    "sum of bools": (lambda x: (x > 0).sum(0), [3, 4]),
    "sum of nothing": (lambda x: x.sum(0), [0, 3]),
    "mean": (lambda x: x.mean(-1), [3, 4]),
    "extremes": (lambda x: (x.amax(0), x.amin((0, 1)), x.detach().max(), x.detach().min()), [3, 4]),
    "argmax": (lambda x: (x.argmax(), x.T.argmax(), x.argmax(1, keepdim=True)), [3, 4]),
    "argmax of ties and NaN": (lambda x: x.argmax(1), I([[1, 3, 3], [1, math.nan, math.nan]])),
    "any and all": (lambda x: ((x > 0).any(0), (x > 0).all(1), x.any(), (x > 0).all()), [3, 4]),
    "norms": (
        lambda x: [torch.linalg.vector_norm(x.detach(), p) for p in (1, 2, 3, math.inf)],
        [6],
    ),
    "cumsum": (lambda x: (x.detach().cumsum(0), (x > 0).cumsum(-1)), [3, 4]),
    "softmax": (lambda x: x.T.softmax(0), [3, 4]),
    "log_softmax": (lambda x: x.log_softmax(-1), [3, 4]),
    "mean loss": (F.cross_entropy, [5, 4], TARGETS),
    "summed loss": (lambda *args: F.nll_loss(*args, reduction="sum"), [5, 4], TARGETS),
    "weighted losses": (
        lambda x, t, w: [F.nll_loss(x, t, w.detach().abs(), reduction=r) for r in ("none", "mean")],
        [5, 4],
        TARGETS,
        [4],
    ),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (3, 4), w, b), [2, 3, 4], [3, 4], [3, 4]),
    "bare layer norm": (lambda x: F.layer_norm(x.T, (6,)), [6, 3]),
    "rms norm": (lambda x, w: F.rms_norm(x, (4,), w), [2, 3, 4], [4]),
    "bare rms norm": (lambda x: F.rms_norm(x, (3, 4), eps=0.1), [2, 3, 4]),
    "causal attention": (attention(is_causal=True), [2, 2, 3, 4], [2, 2, 5, 4], [2, 2, 5, 4]),
    # Stored by position, where the CPU lays its gradients out as CUDA does.
    "grouped attention": (
        lambda *args: attention(enable_gqa=True, scale=0.3)(*(x.transpose(1, 2) for x in args)),
        [1, 3, 4, 4],
        *[[1, 3, 2, 4]] * 2,
    ),
    "attention to nothing": (attention(), *[[1, 2, 2, 4]] * 3, I([[False, False], [True, False]])),
    "conv1d": (lambda *args: F.conv1d(*args, stride=2, padding=1), [2, 3, 7], [4, 3, 3], [4]),
    "conv2d": (
        lambda *args: F.conv2d(*args, dilation=(1, 2), groups=2),
        [1, 4, 4, 6],
        [6, 2, 2, 2],
    ),
    "conv2d, channels last": (
        lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w),
        [2, 4, 4, 3],
        [2, 3, 2, 2],
    ),
    "conv3d": (lambda *args: F.conv3d(*args, padding=(1, 0, 1)), [1, 2, 3, 3, 3], [2, 2, 2, 2, 2]),
    "linear": (F.linear, [2, 3, 4], [5, 4], [5]),
    "embedding": (lambda i, w: F.embedding(i, w, padding_idx=1), I([[1, 3], [3, 0]]), [4, 3]),
    "gather": (lambda x, i: x.gather(1, i), [3, 4], I([[3, 3], [0, 1]])),
    "scatter": (lambda x, i, y: x.scatter(0, i, y), [3, 4], I([[2, 0]]), [1, 2]),
    "scatter a number": (lambda x, i: x.scatter(1, i, 7), [3, 4], I([[2], [0]])),
    "scatter_add": (lambda x, i, y: x.scatter_add(1, i, y), [2, 4], I([[1, 1, 3]]), [1, 3]),
    "index_select": (lambda x, i: x.index_select(-1, i), [3, 4], I([3, 0, 3], dtype=torch.int32)),
    "index": (lambda x, i: x[:, i], [2, 3, 4], I([[-1, 0], [2, 2]])),
    "index from the CPU": (lambda x, i: x.mT[i], [2, 3, 4], OnCpu(I([1, 1, -2]))),
    "adjacent indices": (lambda x, i, j: x[:, i, j], [2, 3, 4], I([[0], [-1]]), I([3, -4, 1])),
    "separate indices": (lambda x, i, j: x.detach()[i, :, j], [2, 3, 4], I([1, -2]), I([-1, 2])),
    "index_put": (assigned, [3, 4], I([2, 0]), I([-1, 1]), [2]),
    "cat": (lambda x, y: torch.cat([x, x.new_empty(0), y.double()], -1), [2, 3], [2, 1]),
    "triangles": (lambda x: (x.tril(-1), x.mT.triu(1), x.tril(2**62)), [2, 3, 4]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_cpu_on_the_driver(name, dtype):
    function, *given = CASES[name]
    args = [
        torch.randn(arg, dtype=dtype, requires_grad=True) if isinstance(arg, list) else arg
        for arg in given
    ]
    with only_on_the_driver():
        assert assert_like_cpu(function, *args)


def test_layer_norm_takes_float32_parameters_with_a_16_bit_input():
    x = torch.randn(3, 8, dtype=torch.bfloat16, requires_grad=True)
    weight, bias = torch.randn(2, 8).unbind()
    with only_on_the_driver():
        assert assert_like_cpu(
            torch.native_layer_norm, x, (8,), weight.requires_grad_(), bias, 1e-5
        )


@pytest.mark.parametrize("shape", [(0, 4), (1,) * 17 + (4,)])
def test_rms_norm_has_gradients_where_the_kernels_cannot_run(shape):
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(4, requires_grad=True)
    assert assert_like_cpu(lambda x, weight: F.rms_norm(x, (4,), weight), x, weight)


def test_rms_norm_gradients_do_not_depend_on_the_kernel():
    x, weight, grad = torch.randn(3, 4), torch.randn(4), torch.randn(3, 4)
    rstd = torch._fused_rms_norm(x, [4], weight, None)[1]
    want = torch.autograd.grad(
        F.rms_norm(x.requires_grad_(), (4,), weight.requires_grad_()), (x, weight), grad
    )
    with torch.no_grad():  # The kernel is not offered a weight of another dtype.
        args = put(grad), put(x), [4], put(rstd), put(weight.double()), [True, True]
        got = torch.ops.aten._fused_rms_norm_backward(*args)
    torch.testing.assert_close([t.cpu() for t in got], want, check_dtype=False)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x, i: x.index_select(0, i), "index_select"),
        (lambda x, i: x.index_select(1, -i), "index_select"),
        (lambda x, i: x[i * 0, i], "index"),
        (lambda x, i: x.index_add_(0, i, x[:1].clone()), "index_add"),
        (lambda x, i: F.nll_loss(x[:1], i), "nll_loss"),
    ],
)
def test_a_bad_index_raises_by_the_next_synchronisation(function, op):
    x, index = put(torch.ones(3, 3)), put(I([3]))

    def run():
        function(x, index)
        torch.tenon.synchronize()

    with pytest.raises(IndexError, match=f"{op}.*out of bounds"):
        run()
    assert x.sum().item() == 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_random_fills_have_their_moments(dtype):
    x = torch.empty(20_000, dtype=dtype, device="tenon")
    fills = {
        (1, 1 / 3**0.5): lambda: x.uniform_(0, 2),
        (-1, 2): lambda: x.normal_(-1, 2),
        (0.2, 0.4): lambda: x.bernoulli_(0.2),
    }
    for (mean, deviation), fill in fills.items():
        with only_on_the_driver():
            values = fill().cpu().double()
        assert values.mean().item() == pytest.approx(mean, abs=0.04 * deviation)
        assert values.std().item() == pytest.approx(deviation, rel=0.03)


def test_a_tensor_drawn_in_pieces_equals_one_drawn_whole():
    torch.manual_seed(5)
    whole = torch.randn(6, 4, device="tenon")
    torch.manual_seed(5)
    pieces = [torch.randn(2, 4, device="tenon"), torch.empty(4, 4, device="tenon").T.normal_()]
    assert torch.equal(whole.cpu(), torch.cat(pieces).cpu())


def test_the_loss_scale_follows_the_cpus():
    def history(scale, clean_steps, flags):
        update = torch._amp_update_scale_
        return [update(scale, clean_steps, flag, 2.0, 0.5, 2).clone() for flag in flags]

    flags = I([0.0, 0, 0, 1, 0, 1, 0, 0, 0, 0]).view(-1, 1)
    with only_on_the_driver():
        for start in (8.0, 2.0**127):
            assert assert_like_cpu(history, I(start), I(0, dtype=torch.int32), flags)


@pytest.mark.parametrize("bad", [1.0, math.inf, math.nan])
def test_unscaling_reports_what_is_not_finite(bad):
    grads = [torch.randn(3, 2).T, torch.empty(0), I([2, bad], dtype=torch.float16)]
    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    with only_on_the_driver():
        assert assert_like_cpu(unscale, grads, I(0.0), I(0.25))


def test_indices_of_a_long_dimension_need_no_memory_in_proportion_to_it():
    size = 2**21 + 5
    x = put(torch.zeros(3, size, dtype=torch.int8))
    rows, columns = put(I([0, -1, 0, 1, 0])), put(I([-2, -1, 0, 1, -2], dtype=torch.int32))
    torch.tenon.reset_peak_memory_stats()
    before = torch.tenon.memory_allocated()
    with only_on_the_driver():
        x[rows[:4], columns[:4]] = put(I([1, 2, 3, 4], dtype=torch.int8))
        picked = x[rows, columns]
    assert torch.tenon.max_memory_allocated() - before < 2**20
    assert picked.tolist() == [1, 2, 3, 4, 1]
    assert x.cpu().nonzero().tolist() == [[0, 0], [0, size - 2], [1, 1], [2, size - 1]]
    # Each of these would be in range if the tensor were one line.
    for column in (size, -size - 1):
        with pytest.raises(IndexError):
            x[put(I([1])), put(I([column]))].cpu()


def test_a_mask_of_bytes_selects_with_one_warning():
    x, mask = put(I([1, 2, 3])), put(I([2, 0, 1], dtype=torch.uint8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert x[mask].tolist() == [1, 3]
    assert sum("uint8 is now deprecated" in str(each.message) for each in caught) == 1
