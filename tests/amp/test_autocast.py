import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from tests.support import assert_matches, put

LOWER = [torch.float16, torch.bfloat16]


def test_the_same_operators_have_a_policy_as_on_cuda():
    def wrapped(key):
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        return {name for name in names if name.startswith("aten::") and "cudnn" not in name}

    assert wrapped("AutocastPrivateUse1") == wrapped("AutocastCUDA")
    assert len(wrapped("AutocastPrivateUse1")) > 100


# Each is given a float32 and a 16-bit matrix, and its result's dtype is CUDA's documented one.
POLICIES = {
    "mm": (lambda wide, low: wide @ low, "lower"),
    "linear": (lambda wide, low: F.linear(wide, wide, wide[0]), "lower"),
    "conv1d": (lambda wide, low: F.conv1d(wide[None], wide[..., None]), "lower"),
    "attention": (lambda w, low: F.scaled_dot_product_attention(*[w[None, None]] * 3), "lower"),
    "exp": (lambda wide, low: low.exp(), "float32"),
    "layer_norm": (lambda wide, low: F.layer_norm(low, (4,)), "float32"),
    "mse_loss": (lambda wide, low: F.mse_loss(low, low.T), "float32"),
    "softmax": (lambda wide, low: low.softmax(0), "float32"),
    "sum": (lambda wide, low: low.sum(), "float32"),
    "sum with a dtype": (lambda wide, low: low.sum(dtype=low.dtype), "lower"),
    "norm": (lambda wide, low: torch.ops.aten.norm.Scalar(low, 2), "float32"),
    "dot of both": (lambda wide, low: wide[0].dot(low[0]), "float32"),
    "dot of lower": (lambda wide, low: low[0].dot(low[1]), "lower"),
    "relu": (lambda wide, low: low.relu(), "lower"),
    "float64": (lambda wide, low: wide.double() @ wide.double(), "float64"),
}


@pytest.mark.parametrize("dtype", LOWER)
@pytest.mark.parametrize("name", POLICIES)
def test_result_has_the_dtype_of_its_policy(name, dtype):
    compute, policy = POLICIES[name]
    x = torch.randn(4, 4).to(dtype).float()
    with torch.autocast("tenon", dtype):
        got = compute(put(x), put(x.to(dtype)))
    assert got.dtype == (dtype if policy == "lower" else getattr(torch, policy))
    assert_matches(got.float(), compute(x, x).float(), atol=0.03, rtol=0.02)


@pytest.mark.parametrize("dtype", LOWER)
def test_autocast_to_float32_widens_a_16_bit_layer(dtype):
    x, weight = torch.randn(2, 4, 64).to(dtype)
    on_device = put(weight).requires_grad_()
    with torch.autocast("tenon", dtype), torch.autocast("tenon", torch.float32):
        got = F.linear(put(x), on_device)
    assert_matches(got, F.linear(x.double(), weight.double()).float())
    got.sum().backward()
    assert_matches(on_device.grad, x.double().sum(0).expand(4, -1).to(dtype))


def test_cpu_tensors_and_disabled_regions_are_left_alone():
    x = torch.randn(3, 3)
    with torch.tenon.amp.autocast():
        assert (put(x) @ put(x)).dtype == torch.float16
        assert (x @ x).dtype == torch.float32
        with torch.tenon.amp.autocast(enabled=False):
            assert (put(x) @ put(x)).dtype == torch.float32
    assert (put(x) @ put(x)).dtype == torch.float32


def test_fake_tensors_follow_the_policy():
    with FakeTensorMode(), torch.autocast("tenon", torch.bfloat16):
        x = torch.empty(3, 3, device="tenon")
        assert (x @ x).dtype == torch.bfloat16


def test_binary_cross_entropy_is_refused():
    x = put(torch.rand(3))
    with torch.autocast("tenon"), pytest.raises(RuntimeError, match="BCEWithLogitsLoss"):
        F.binary_cross_entropy(x, x)


@pytest.mark.parametrize("dtype", LOWER)
def test_gradients_reach_float32_weights(dtype):
    reference = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))
    x, labels = torch.randn(6, 8), torch.randint(3, (6,))
    model = copy.deepcopy(reference).to("tenon")
    F.cross_entropy(reference(x), labels).backward()
    with torch.autocast("tenon", dtype):
        loss = F.cross_entropy(model(put(x)), put(labels))
    loss.backward()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(got.grad, want.grad, atol=0.01, rtol=0.03)


@pytest.mark.parametrize(
    ("cast_inputs", "inside"), [(None, torch.bfloat16), (torch.float32, torch.float32)]
)
def test_custom_functions_see_one_autocast_state_both_ways(cast_inputs, inside):
    from torch.tenon.amp import custom_bwd, custom_fwd

    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @custom_fwd(cast_inputs=cast_inputs)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            seen.append((x @ x).dtype)
            return x @ x

        @staticmethod
        @custom_bwd
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            seen.append((x.float() @ x.float()).dtype)
            return grad @ x.T + x.T @ grad

    x = put(torch.eye(2, dtype=torch.bfloat16)).requires_grad_()
    with torch.tenon.amp.autocast(dtype=torch.bfloat16):
        y = Square.apply(x)
    y.sum().backward()
    assert seen == [inside, inside]
    assert_matches(x.grad, torch.full((2, 2), 2, dtype=torch.bfloat16))
