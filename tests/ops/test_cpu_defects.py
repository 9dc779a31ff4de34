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
