"""Calls that the CPU's own kernels get wrong. The reference is the same sum done another way."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from tests.support import assert_matches, put, ramp

OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.5, weight_decay=0.1),
    "adam": functools.partial(optim.Adam, amsgrad=True),
    "adamw": optim.AdamW,
    "adagrad": optim.Adagrad,
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_optimizers_match_the_plain_ones(name, layout, dtype):
    def train(make, **options):
        params = [nn.Parameter(LAYOUTS[layout](make(ramp(n, 15).sin()))) for n in (9, 1)]
        optimizer = OPTIMIZERS[name](params, **options)
        for _ in range(2):
            for param in params:
                param.grad = make(ramp(*param.shape).cos().sign())
            optimizer.step()
        return torch.cat(params).double()

    got = train(lambda x: put(x).to(dtype), fused=True, lr=torch.tensor([0.25]))
    tolerance = 8 * torch.finfo(dtype).eps
    assert_matches(got, train(torch.Tensor.double, lr=0.25), rtol=0, atol=tolerance)


def test_a_fused_step_names_a_state_of_another_shape_and_changes_nothing():
    params = [nn.Parameter(put(ramp(n))) for n in (3, 4)]
    optimizer = optim.Adam(params, lr=0, fused=True)
    sum(param.sum() for param in params).backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 1
    optimizer.state[params[1]]["exp_avg"] = put(ramp(2))
    with pytest.raises(RuntimeError, match=r"exp_avgs\[1\] has shape \[2\]"):
        optimizer.step()
    assert_matches(params[0], ramp(3))


@pytest.mark.parametrize("layout", ["transposed", "sliced"])
@pytest.mark.parametrize(
    "op",
    [
        F.gelu,
        lambda x, **out: F.avg_pool3d(x, 2, **out),
        lambda x, **out: torch.narrow_copy(x, 2, 1, 2, **out),
        torch.fft.ihfft2,
    ],
)
def test_a_strided_out_gets_the_result(op, layout):
    x = torch.randn(2, 4, 4, 6)
    want = op(x)
    out = put(torch.zeros_like(want))
    out = out.mT.contiguous().mT if layout == "transposed" else torch.stack([out, out], -1)[..., 0]
    op(put(x), out=out)
    assert_matches(out, want)


def test_the_norm_of_a_large_float32_gradient():
    part = torch.randn(1 << 20)
    parameter = nn.Parameter(torch.empty(32, 1 << 20, device="tenon"))
    parameter.grad = put(part).repeat(32, 1)
    got = nn.utils.clip_grad_norm_([parameter], 1.0).item()
    assert got == pytest.approx(32**0.5 * part.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize("order", [0, 1, 2, 3, -1, 0.5, torch.inf])
@pytest.mark.parametrize(
    ("view", "dim"),
    [
        (lambda x: x, None),
        (lambda x: x.permute(2, 0, 1), None),
        (lambda x: x[:, ::2, 1:], None),
        (lambda x: x, (0, -1)),
        (lambda x: x.view(-1, 3), 0),
        (lambda x: x.flatten()[:1].expand(3, 5000), 1),
    ],
)
@pytest.mark.parametrize("keepdim", [False, True])
def test_norms_of_many_float32_terms(order, view, dim, keepdim):
    x = torch.rand(6, 7, 9001) + 0.5
    want = torch.linalg.vector_norm(view(x.double()), order, dim, keepdim).float()
    got = torch.linalg.vector_norm(view(put(x)), order, dim, keepdim)
    assert_matches(got, want, rtol=1e-4 if order == 0.5 else 3e-5, atol=0)


def test_a_long_float32_dot_product():
    x = torch.full((1 << 24,), 1.1)
    assert put(x).dot(put(x)).item() == pytest.approx(x[0].item() ** 2 * len(x), rel=1e-4)


def test_batch_norm_of_millions_of_values_with_channels_last():
    def run(x):
        x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
        bias = x.new_zeros(2, requires_grad=True)
        out = F.batch_norm(x, None, None, x.new_ones(2), bias, training=True)
        assert out.stride() == x.stride()
        return out, *torch.autograd.grad(out, (x, bias), x.detach().square())

    x = torch.rand(128, 2, 128, 128) + 0.5
    for got, want in zip(run(put(x)), run(x.double()), strict=True):
        assert_matches(got, want.float(), rtol=5e-5, atol=5e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [6, 60])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bag_scales_each_row_by_its_own_frequency(mode, rows, dtype):
    table = torch.zeros(rows, 2, dtype=dtype, device="tenon", requires_grad=True)
    bags = put(torch.tensor([[0, 0, 0, 5], [0, 2, 5, 5]]))
    F.embedding_bag(bags, table, mode=mode, scale_grad_by_freq=True).sum().backward()
    want = torch.zeros(rows, 2, dtype=dtype)
    want[[0, 2, 5]] = 1 if mode == "sum" else 1 / 4
    assert_matches(table.grad, want)


@pytest.mark.parametrize("median", [torch.median, torch.nanmedian])
def test_the_median_along_an_expanded_dimension(median):
    row = torch.arange(5.0)
    assert_matches(median(put(row).expand(5, 5), 0).values, row)
