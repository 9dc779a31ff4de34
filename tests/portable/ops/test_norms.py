"""Batch, group and weight norm."""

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
    channels_last,
    check,
    each,
    leaf,
    on_the_device,
    real,
)

pytestmark = needs_compiler

X = leaf(3, 6, 4, 5)
WEIGHT, BIAS, MEAN, VARIANCE = leaf(6), leaf(6, seed=1), real(6, seed=2), real(6, seed=3).exp()
BATCH = "native_batch_norm native_batch_norm_backward"
GROUP = "native_group_norm native_group_norm_backward"
WEIGHTS = "_weight_norm_interface _weight_norm_interface_backward"


def first(operator):
    """The statistics are float32 for any 16-bit input."""
    return lambda *args: operator(*args)[0]


CASES = [
    case(BATCH, F.batch_norm, X, MEAN, VARIANCE, WEIGHT, BIAS, True, 0.25),
    case(BATCH, F.batch_norm, channels_last(X), MEAN, VARIANCE, WEIGHT, BIAS, False),
    case(BATCH, F.batch_norm, (real(9, 6) + 30).requires_grad_(), None, None, training=True),
    case(BATCH, F.instance_norm, X),
    case(
        "_native_batch_norm_legit",
        first(aten._native_batch_norm_legit),
        X,
        WEIGHT,
        BIAS,
        MEAN,
        VARIANCE,
        True,
        0.1,
        1e-5,
    ),
    case(
        "_native_batch_norm_legit.no_stats",
        first(aten._native_batch_norm_legit),
        X,
        WEIGHT,
        None,
        True,
        0.1,
        1e-5,
    ),
    case(
        "_batch_norm_with_update batch_norm_backward",
        first(aten._batch_norm_with_update),
        X,
        WEIGHT,
        BIAS,
        MEAN,
        VARIANCE,
        0.1,
        1e-5,
    ),
    case(GROUP, F.group_norm, X, 2, WEIGHT, BIAS),
    case("native_group_norm", F.group_norm, channels_last(X).detach(), 3),
    case(GROUP, F.group_norm, leaf(4, 6), 1, WEIGHT),
    case(WEIGHTS, torch._weight_norm, X, leaf(3, 1, 1, 1), 0),
    case(WEIGHTS, torch._weight_norm, X, leaf(1, 1, 1, 5), 3),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Normalisation", CASES)


def test_float32_parameters_beside_a_16_bit_input():
    def run(device, narrow, wide):
        norm = torch.nn.BatchNorm2d(6, device=device, dtype=wide)
        x = X.detach().bfloat16().to(device, narrow).requires_grad_()
        y = norm(x)
        y.backward(real(*X.shape, seed=1).bfloat16().to(y))
        return y, x.grad, norm.weight.grad, norm.bias.grad, norm.running_mean, norm.running_var

    with on_the_device():
        got = run("tenon", torch.bfloat16, torch.float32)
    assert [each.dtype for each in got] == [torch.bfloat16] * 2 + [torch.float32] * 4
    for ours, exact in zip(got, run("cpu", torch.float64, torch.float64), strict=True):
        assert_near(ours, exact)


def test_an_out_of_the_wrong_size_updates_the_statistics_once():
    x, mean, variance = X.detach().to("tenon"), MEAN.to("tenon"), VARIANCE.to("tenon")
    outs = x.new_empty(1), mean.clone(), mean.clone()
    with pytest.warns(UserWarning, match="resized"):
        torch.native_batch_norm(x, None, None, mean, variance, True, 0.5, 1e-5, out=outs)
    assert_near(mean, (MEAN + X.double().mean((0, 2, 3))) / 2)


@pytest.mark.sweep
@FLOATS
@pytest.mark.parametrize("arrange", [lambda x: x, channels_last], ids=["first", "last"])
def test_real_sizes(arrange, dtype):
    x = arrange((real(4, 6, 224, 224) + 3).requires_grad_())
    check(F.batch_norm, x, MEAN, VARIANCE, WEIGHT, BIAS, True, dtype=dtype)
    # Autograd gives the input's gradient the CPU's layout only on the CPU.
    check(F.group_norm, x.detach().requires_grad_(x.is_contiguous()), 2, WEIGHT, BIAS, dtype=dtype)
