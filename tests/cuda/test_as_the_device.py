"""Sizes that only a GPU's kernels tell apart, and groups on NCCL. Runs with TENON_DRIVER=cuda."""

import os

import pytest
import torch
import torch.nn.functional as F

from tests import ranks
from tests.distributed.test_training import ddp, fsdp1, fsdp2
from tests.distributed.training import assert_like_one_process
from tests.ops.compare import only_on_the_driver
from tests.support import DRIVER, ON_CUDA, put
from tools.gpu_check import routes

pytestmark = pytest.mark.skipif(not ON_CUDA, reason="needs TENON_DRIVER=cuda")

# The emulation's blocks are small, and so is its speed.
SIZE = 512 if DRIVER == "cuda" else 32
SLACK = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}

CASES = {
    "mean": (lambda x: x.square().mean(), [(2 * SIZE + 1, 2 * SIZE)]),
    "column mean": (lambda x: x.mean(0), [(8 * SIZE, SIZE + 3)]),
    "softmax": (lambda x: x.log_softmax(1), [(9, 64 * SIZE + 5)]),
    "norm": (
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        [(SIZE, 4 * SIZE), *[(4 * SIZE,)] * 2],
    ),
    "linear": (F.linear, [(2, SIZE, SIZE), (3 * SIZE, SIZE), (3 * SIZE,)]),
    "many products": (torch.baddbmm, [(70_000, 2, 2)] * 3),
    "convolution": (F.conv2d, [(2, 16, SIZE // 8, SIZE // 8), (32, 16, 3, 3)]),
    "biased convolution": (F.conv2d, [(2, 3, SIZE // 8, SIZE // 8), (5, 3, 3, 3), (5,)]),
    "attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        [(2, 4, SIZE + 8, 64), *[(2, 2, SIZE + 8, 64)] * 2],
    ),
    "attention on thirds": (
        lambda x: F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in x.unbind(2))),
        [(2, SIZE, 3, 4, 32)],
    ),
}


# The library's family that must serve a case. cuDNN has no attention in float32.
SERVED = {
    **dict.fromkeys(["linear", "many products"], "matmul"),
    **dict.fromkeys(["convolution", "biased convolution"], "convolution"),
    **dict.fromkeys(["attention", "attention on thirds"], "attention"),
}
TF32_SLACK = 2e-3


@pytest.fixture
def allow_tf32():
    before = torch._C._get_cudnn_allow_tf32()
    yield torch._C._set_cudnn_allow_tf32
    torch._C._set_cudnn_allow_tf32(before)


@pytest.mark.parametrize("dtype", SLACK, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_large_call_and_its_gradients_match_float64(name, dtype, allow_tf32):
    allow_tf32(False)
    assert_matches_float64(name, dtype, SLACK[dtype])


def test_a_convolution_in_tf32_keeps_ten_bits(allow_tf32):
    allow_tf32(True)
    assert_matches_float64("convolution", torch.float32, TF32_SLACK)


def assert_matches_float64(name, dtype, slack):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    exact = [each.double().requires_grad_() for each in inputs]
    ours = [put(each).requires_grad_() for each in inputs]
    want = function(*exact)
    direction = torch.randn(want.shape).to(dtype)
    wanted = [want, *torch.autograd.grad(want, exact, direction.double())]
    with only_on_the_driver():
        got = function(*ours)
        found = [got, *torch.autograd.grad(got, ours, put(direction))]
    for got, want in zip(found, wanted, strict=True):
        error = (got.detach().cpu().double() - want).abs().max()
        assert error <= slack * want.abs().max() + torch.finfo(dtype).tiny
    if name in SERVED and (SERVED[name], dtype) != ("attention", torch.float32):
        assert routes.fallbacks([SERVED[name]]) == []


@pytest.mark.skipif(DRIVER != "cuda", reason="takes a GPU's memory and speed")
def test_elements_beyond_thirty_two_bits():
    count = 2**32 + 40
    with only_on_the_driver():
        x = torch.zeros(count, dtype=torch.uint8, device="tenon")
        x[-3:].fill_(2)
        x.add_(1)
        assert x[torch.tensor([0, count - 1], device="tenon")].tolist() == [1, 3]
        assert x.view(2, -1).amax(1).tolist() == [1, 3]
    del x
    torch.tenon.empty_cache()


def transport(rank, world):
    from torch_tenon.distributed import transport

    return transport()


@pytest.mark.skipif("TENON_TEST_RANK_ENV" not in os.environ, reason="needs the GPU check's ranks")
def test_nccl_serves_the_ranks():
    assert ranks.run(transport) == ["driver"] * 2


@pytest.mark.parametrize("setup", [ddp, fsdp1, fsdp2])
def test_two_ranks_match_one_process(setup):
    assert_like_one_process(ranks.run(setup))
