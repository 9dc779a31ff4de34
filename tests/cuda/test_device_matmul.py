"""Products on cuBLASLt: TF32, unaligned rows and float8. Runs with TENON_DRIVER=cuda."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F

from tests.amp import float8
from tests.amp.float8 import E4M3, E5M2, LINE, RECIPES, WHOLE, Factor, exact_product
from tests.support import DRIVER, ON_CUDA, assert_matches, put

pytestmark = pytest.mark.skipif(not ON_CUDA, reason="needs TENON_DRIVER=cuda")

# The emulation is slow.
SIZE = 512 if DRIVER == "cuda" else 16


def routes_of(op):
    rows = (row for row in torch.tenon.op_stats() if row.op.startswith(f"aten::{op}"))
    return {"portable" if row.portable else row.route for row in rows}


@contextlib.contextmanager
def served_by(route, op):
    torch.tenon.reset_op_stats()
    yield
    assert routes_of(op) == {route}


@contextlib.contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def has_block_scales():
    """Only Hopper has, with cuBLASLt 12.9."""
    if DRIVER == "cuda":
        return any(name in torch.tenon.get_device_name() for name in ("H100", "H200", "H800"))
    return not {"EMULATED_CAPABILITY", "EMULATED_BLAS_VERSION"} & set(os.environ)


def error_of(function, *inputs):
    want = function(*(each.double() for each in inputs))
    return float((function(*map(put, inputs)).cpu() - want).norm() / want.norm())


@pytest.mark.parametrize("function", [torch.matmul, lambda a, b: F.linear(a, b, b[0])])
def test_float32_is_rounded_to_tf32_only_while_that_is_permitted(function):
    """One shape goes back and forth, so a plan that is kept for the other setting shows."""
    inputs = torch.randn(2, 2 * SIZE, 2 * SIZE)
    torch.tenon.reset_op_stats()
    for name in ("highest", "high", "highest", "medium"):
        with precision(name):
            error = error_of(function, *inputs)
        assert error < 2e-6 if name == "highest" else 5e-5 < error < 2e-3, name
    assert routes_of("mm") | routes_of("addmm") == {"driver"}


def test_tf32_spares_what_it_spares_on_cuda():
    a, b = torch.randn(2, 2 * SIZE, 2 * SIZE)
    with precision("high"):
        assert error_of(torch.mm, a.double(), b.double()) < 1e-14
        assert error_of(torch.mv, a, b[0]) < 2e-6
        assert error_of(torch.dot, a[0].abs(), b[0].abs()) < 2e-6
        # TF32 holds every 16-bit float.
        got = torch.mm(put(a.half()), put(b.half()), out_dtype=torch.float32).cpu()
    want = a.half().double() @ b.half().double()
    assert (got - want).norm() < 2e-5 * want.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_the_logits_of_gpt2_and_their_gradients(dtype, biased):
    """No row of 50,257 but the first is aligned. Whole numbers make each result exact."""
    shapes = [(SIZE // 8, SIZE // 2), (50257, SIZE // 2), (50257,)][: 2 + biased]
    exact = [torch.randint(-2, 3, shape).double().requires_grad_() for shape in shapes]
    ours = [put(each.detach().to(dtype)).requires_grad_() for each in exact]
    want = F.linear(*exact)
    direction = torch.randint(-2, 3, want.shape).double()
    torch.tenon.reset_op_stats()
    got = F.linear(*ours)
    found = got, *torch.autograd.grad(got, ours, put(direction.to(dtype)))
    assert routes_of("mm") | routes_of("addmm") == {"driver"}
    for got, each in zip(found, (want, *torch.autograd.grad(want, exact, direction)), strict=True):
        assert_matches(got, each.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", float8.FORMATS, ids=str)
def test_casts_have_the_bits_of_torchs(dtype):
    x = float8.hard_floats()
    with float8.on_the_device():
        got = put(x).to(dtype)
        back = got.float()
    float8.assert_same_bits(got, x.to(dtype))
    assert_matches(back, x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


# Three blocks of terms need padding, and eight do not. The emulation has no bias at a depth of 144.
SHAPES = [(260, 384, 384), (128, 272, 1024), (4, 16, 144)]
if DRIVER != "cuda":
    SHAPES[:2] = (132, 144, 384), (4, 144, 512)


@pytest.mark.parametrize("operator", [float8.first_operator, float8.second_operator])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("formats", "dtype", "bias_dtype", "fast"),
    [
        ((E4M3, E4M3), torch.bfloat16, torch.bfloat16, True),
        ((E5M2, E4M3), torch.float16, None, False),
        ((E4M3, E5M2), torch.float32, torch.float32, False),
    ],
    ids=["bfloat16", "float16", "float32"],
)
def test_a_float8_product_is_exact(recipe, operator, formats, dtype, bias_dtype, fast):
    """Each scale differs from its neighbours, so one that is read from the wrong place shows."""
    on_blas = recipe in ("tensor", "row") or has_block_scales()
    for m, n, k in SHAPES:
        a = Factor(m, k, RECIPES[recipe][0], formats[0])
        b = Factor(n, k, RECIPES[recipe][1], formats[1])
        bias = torch.randint(-99, 99, (n,)).to(bias_dtype) if bias_dtype else None
        multiply, tensors = operator(a, b, bias, dtype, fast)
        with served_by("driver" if on_blas else "portable", "_scaled_mm"):
            got = multiply(*tensors)
        assert_matches(got, exact_product(a, b, bias, dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("m", "n", "k", "formats", "blocks"),
    [
        (1, 32, 48, (E4M3, E4M3), (WHOLE, WHOLE)),
        (33, 32, 48, (E4M3, E4M3), (LINE, WHOLE)),
        (32, 32, 48, (E5M2, E5M2), (LINE, LINE)),
        (5, 17, 40, (E4M3, E5M2), (WHOLE, LINE)),
    ],
)
def test_what_torch_cuda_refuses_still_runs_on_cublaslt(m, n, k, formats, blocks):
    """The factors lie the other way, and nothing is aligned."""

    def awkward(x):
        room = torch.empty(x.size(1), x.size(0) + 1, dtype=x.dtype, device="tenon")
        return room[:, 1:].T.copy_(x)

    a, b = Factor(m, k, blocks[0], formats[0]), Factor(n, k, blocks[1], formats[1])
    out = awkward(torch.zeros(m, n).half())
    tensors = awkward(a.matrix), awkward(b.matrix).T, awkward(a.scales), awkward(b.scales).T
    with served_by("driver", "_scaled_mm"):
        torch._scaled_mm(*tensors, out_dtype=out.dtype, out=out)
    assert_matches(out, exact_product(a, b, None, out.dtype), rtol=0, atol=0)


def test_a_long_float8_sum_keeps_its_small_terms():
    """Without fast accumulation, tensor cores must move their short sums to float32 as they go."""
    a, b = (torch.rand(16, 32 * SIZE).to(E4M3) for _ in range(2))
    one = put(torch.ones(()))
    with served_by("driver", "_scaled_mm"):
        got = torch._scaled_mm(put(a), put(b).T, one, one, out_dtype=torch.float32)
    assert_matches(got, (a.double() @ b.double().T).float(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("by_row", [False, True], ids=["by tensor", "by row"])
def test_a_linear_layer_trains_in_float8(by_row):
    with float8.on_the_device(), served_by("driver", "_scaled_mm"):
        got = float8.train("tenon", by_row)
    float8.assert_trains_like_float64(got, by_row)
