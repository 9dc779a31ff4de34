"""16-bit calls run in float32 and are rounded once. test_long_sums.py has the sums."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from tests.ops.widen_rules import listed
from tests.support import assert_matches, once, put, run_python

aten = torch.ops.aten
in_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)

# The operands of those that take more than one tensor.
CALLS = {
    **dict.fromkeys(["add", "div", "mul", "rsub", "sub"], lambda x, y, z: (x, y)),
    **dict.fromkeys(["addcdiv", "addcmul", "lerp"], lambda x, y, z: (x, y, z)),
    **{
        f"{name}_backward": lambda x, y, z: (x, y) for name in ("gelu", "hardswish", "silu", "tanh")
    },
    "leaky_relu_backward": lambda x, y, z: (x, y, 0.123, False),
    "native_dropout_backward": lambda x, y, z: (x, y > 0, 1.111),
}


def assert_rounded_once(function, dtype):
    """`function` takes three tensors. Both the vector loop and the strided one are tried."""
    operands = (torch.randn(3, 4002) * 3).to(dtype)
    for step in (1, 2):
        got = function(*put(operands)[:, ::step])
        want = function(*operands.double()[:, ::step])
        assert got.dtype == dtype
        want = want.where(want.to(dtype).isfinite(), want.to(dtype).double())
        # float32's own error shows where terms cancel.
        assert_matches(
            got.double(), want, rtol=0.51 * torch.finfo(dtype).eps, atol=4e-6, equal_nan=True
        )


@in_16_bits
@pytest.mark.parametrize("name", sorted(listed("kRoundOnce")))
def test_an_operator_that_keeps_16_bits_rounds_once(name, dtype):
    operands = CALLS.get(name, lambda x, y, z: (x,))
    assert_rounded_once(lambda *all: getattr(aten, name)(*operands(*all)), dtype)


@in_16_bits
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z: x * 0.123,
        lambda x, y, z: x / 0.123,
        lambda x, y, z: x + 0.123,
        lambda x, y, z: x.clone().sub_(0.123),
        lambda x, y, z: 0.123 - x,
        lambda x, y, z: torch.mul(0.123, x),
        lambda x, y, z: torch.div(0.123, x),
        lambda x, y, z: aten.mul_.Scalar(x.clone(), 0.123),
        lambda x, y, z: x + torch.tensor(0.123),
        lambda x, y, z: torch.tensor(0.123, device=x.device) * x,
        lambda x, y, z: x.lerp(y, torch.tensor(0.123)),
        lambda x, y, z: x.addcmul(y, torch.tensor(0.123)),
        lambda x, y, z: x.add(y, alpha=0.123),
        lambda x, y, z: x.clone().sub_(y, alpha=3),
        lambda x, y, z: x.addcmul(y, z, value=0.123),
        lambda x, y, z: x.lerp(y, 0.123),
        lambda x, y, z: x.rsqrt(),
        lambda x, y, z: x**3,
        lambda x, y, z: aten.sigmoid_backward(x, y),
        lambda x, y, z: F.gelu(x, approximate="tanh"),
    ],
)
def test_factors_and_intermediate_results_are_not_rounded(function, dtype):
    assert_rounded_once(function, dtype)


def test_a_number_that_float16_cannot_hold_is_not_infinite():
    x = put(torch.tensor([-math.inf, -60000, 0], dtype=torch.float16))
    assert (x + 1e5).tolist() == [-math.inf, 40000, math.inf]


@in_16_bits
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_a_list_of_tensors_gets_the_results_of_each_tensor(name, dtype):
    """An optimizer must not depend on `foreach`, as it would if 0.999 were rounded first."""
    one, listed = put(x := torch.randn(1000).to(dtype)), put(x)
    getattr(one, f"{name}_")(0.999)
    getattr(torch, f"_foreach_{name}_")([listed], 0.999)
    assert torch.equal(one, listed)


@in_16_bits
def test_operators_that_depend_on_the_dtype_still_see_it(dtype):
    info, x = torch.finfo(dtype), put(torch.tensor([1, math.inf, 0.1], dtype=dtype))
    assert x.nan_to_num()[1].item() == info.max
    assert x.nextafter(x + 1)[0].item() == 1 + info.eps
    assert (x == 0.1).tolist() == [False, False, True]
    assert torch.empty(1 << 16, dtype=dtype, device="tenon").uniform_().max() < 1
    assert x.unfold(0, 2, 1).data_ptr() == x.data_ptr()
    with pytest.raises(RuntimeError, match=r"dtype|type"):
        x.view(1, 3) @ x.float().view(3, 1)
    with pytest.raises(RuntimeError, match="precision"):
        torch.linalg.inv(x[:1].view(1, 1))


@in_16_bits
def test_written_tensors_keep_their_memory_and_their_neighbours(dtype):
    base = put(torch.full((4, 6), 4.0, dtype=dtype))
    view = base[:, ::2]
    assert view.rsqrt_() is view
    assert torch.cumsum(base[:, 1], 0, out=base[:, 3]).data_ptr() == base[:, 3].data_ptr()
    assert base[2].tolist() == [0.5, 4, 0.5, 12, 0.5, 4]
    with pytest.raises(RuntimeError, match="more than one element"):
        base[:1].expand(4, 6).rsqrt_()
    with pytest.raises(RuntimeError, match="single memory location"):
        base[1:].pow_(base[:-1])
    assert torch.exp2(base.T, out=base.new_empty(0)).stride() == base.T.stride()


@in_16_bits
def test_an_update_of_a_sparse_gradient_reaches_its_aliases(dtype):
    table = nn.Embedding(9, 2, sparse=True, device="tenon", dtype=dtype)
    table(put(torch.tensor([1, 2, 2]))).sum().backward()
    table.weight.grad.detach().div_(2)
    assert table.weight.grad.to_dense()[:3, 0].tolist() == [0, 0.5, 1]


@in_16_bits
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_need_not_be_contiguous(dtype):
    parts = [torch.ones(rows, 2, dtype=dtype) for rows in (3, 600)]
    nested = torch.nested.nested_tensor(parts, device="tenon")
    assert [part[0, 0].item() for part in (nested.mT @ nested).unbind()] == [3, 600]


@in_16_bits
def test_a_result_that_is_always_wide_stays_so(dtype):
    weights = torch.ones(70_001, dtype=dtype, device="tenon")
    assert_matches(weights.long().bincount(weights), torch.tensor([0, 70_001.0]).double())


@pytest.mark.parametrize(
    ("function", "dtype", "a", "b", "want"),
    [
        (torch.add, torch.float16, 33000, 33000, math.inf),
        (torch.div, torch.bfloat16, 1, 3, 171 / 512),
        (torch.maximum, torch.bfloat16, 1, 3, 3),
        (torch.lt, torch.bfloat16, 1, 3, 1),
    ],
)
@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_a_wider_out_holds_the_rounded_result(function, dtype, a, b, want, wide):
    a, b = (put(torch.tensor([each], dtype=dtype)) for each in (a, b))
    assert function(a, b, out=torch.empty(1, dtype=wide, device="tenon")).item() == want


@in_16_bits
@pytest.mark.parametrize("side", [181, 182, 256])
def test_grid_sample_stays_inside_its_tensors(dtype, side):
    # From 182 squared up, a pixel's offset does not fit in 16 bits. A stray one lands in `buffer`.
    buffer = torch.full((2**18,), -7.0, dtype=dtype, device="tenon")
    image = buffer[2**16 :][: side * side].view(1, 1, side, side).fill_(1).requires_grad_()
    corner = torch.ones(1, 1, 1, 2, dtype=dtype, device="tenon")
    sampled = F.grid_sample(image, corner, align_corners=True)
    sampled.backward(torch.ones_like(sampled))
    assert sampled.item() == image.grad[0, 0, -1, -1].item() == image.grad.sum().item() == 1


NORMS = {
    "layer": lambda x, w: torch.native_layer_norm(x, [8], w, w, 1e-12),
    "batch": lambda x, w: torch.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-12),
    "group": lambda x, w: torch.native_group_norm(x, w, w, len(x), 8, 1, 1, 1e-12),
}


@in_16_bits
@pytest.mark.parametrize("name", NORMS)
def test_norm_statistics_are_float32(name, dtype):
    """Rounded, the mean of these values would be far off, and a constant row's rstd infinite."""
    x = (torch.randn(64, 8) + 30).to(dtype)
    x[0] = 30
    upstream = torch.randn(64, 8).to(dtype).index_fill(0, torch.tensor(0), 0)

    def run(x, upstream):
        x, weight = x.requires_grad_(), torch.ones_like(x[0], requires_grad=True)
        out, *statistics = NORMS[name](x, weight)
        return statistics, torch.autograd.grad(out, (x, weight), upstream)

    statistics, grads = run(put(x), put(upstream))
    assert [each.dtype for each in statistics] == [torch.float32] * 2
    for got, want in zip(grads, run(x.double(), upstream.double())[1], strict=True):
        assert got.dtype == dtype
        assert (got.cpu() - want).norm() < torch.finfo(dtype).eps * want.norm()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, (8,)),
        lambda x: F.group_norm(x, 2),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_a_norms_tangent_has_the_dtype_of_its_result(norm):
    x, direction = torch.randn(2, 16, 8).bfloat16()
    _, got = torch.func.jvp(norm, (put(x),), (put(direction),))
    _, want = torch.func.jvp(norm, (x.double(),), (direction.double(),))
    assert_matches(got, want.bfloat16(), rtol=0.03, atol=0.03)


def test_batch_norm_into_empty_outs():
    x = put(torch.randn(4, 3, 5).bfloat16())
    arguments = x, x[0, :, 0], x[1, :, 0], None, None, True, 0.1, 1e-5
    out, *_ = torch.native_batch_norm(*arguments, out=tuple(x.new_empty(0) for _ in range(3)))
    assert_matches(out, torch.native_batch_norm(*arguments)[0].cpu())


@pytest.mark.parametrize("name", ["layer", "batch"])
def test_statistics_have_the_dtype_that_tracing_expects(name):
    def dtypes():
        x = torch.ones(2, 8, dtype=torch.bfloat16, device="tenon")
        return [each.dtype for each in NORMS[name](x, x[0])]

    with FakeTensorMode():
        traced = dtypes()
    assert dtypes() == traced


@in_16_bits
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("narrow", ["parameters", "nothing", "everything"])
def test_batch_norm_takes_either_width_of_parameters_and_buffers(narrow, training, dtype):
    exact, x = nn.BatchNorm1d(3).double().train(training), torch.randn(32, 3).to(dtype)
    norm = copy.deepcopy(exact).to("tenon", dtype if narrow == "everything" else torch.float32)
    for parameter in norm.parameters() if narrow == "parameters" else ():
        parameter.data = parameter.data.to(dtype)
    got, want = norm(put(x)), exact(x.double())
    got.backward(put(x))
    want.backward(x.double())
    assert (got.dtype, norm.weight.grad.dtype) == (dtype, norm.weight.dtype)
    for pair in [
        (got, want),
        (norm.weight.grad, exact.weight.grad),
        (norm.running_var, exact.running_var),
    ]:
        assert_matches(
            pair[0].double(), pair[1], rtol=torch.finfo(pair[0].dtype).eps + 1e-6, atol=1e-6
        )


def test_float16_cross_entropy_is_float32_under_autocast():
    logits, target = put(torch.zeros(4, 70_000).half()), put(torch.zeros(4, dtype=torch.long))
    with torch.autocast("tenon"):
        loss = F.cross_entropy(logits, target, label_smoothing=0.1)
    assert_matches(loss, torch.tensor(math.log(70_000)), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "lookup",
    [
        F.embedding,
        lambda tokens, table: F.embedding_bag(tokens[None], table),
        lambda tokens, table: table[tokens],
        lambda tokens, table: table.index_select(0, tokens),
    ],
)
def test_a_large_table_is_not_copied_to_float32(lookup):
    table = torch.zeros(1 << 16, 64, dtype=torch.bfloat16, device="tenon", requires_grad=True)
    tokens = put(torch.randint(len(table), (512,)))
    torch.tenon.reset_peak_memory_stats()
    before = torch.tenon.memory_allocated()
    lookup(tokens, table).sum().backward()
    assert torch.tenon.max_memory_allocated() - before < 1.2 * table.nbytes


def test_large_logits_are_not_copied_to_float32_twice():
    logits = torch.zeros(512, 1 << 14, dtype=torch.bfloat16, device="tenon", requires_grad=True)
    torch.tenon.reset_peak_memory_stats()
    before = torch.tenon.memory_allocated()
    F.cross_entropy(logits, torch.zeros(512, dtype=torch.long, device="tenon")).backward()
    # The log-probabilities and two gradients.
    assert (
        torch.tenon.max_memory_allocated() - before
        < (3.3 + torch.get_num_threads() / 4) * logits.nbytes
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda table, bad: F.embedding_bag(bad[None], table),
        lambda table, bad: table.index_add_(0, bad, table[:2].clone()),
        lambda table, bad: table.index_put_((bad,), table[:2].clone(), accumulate=True),
    ],
)
@pytest.mark.parametrize("index", [9, -10])
def test_a_bad_index_into_a_16_bit_table_is_refused(call, index):
    table = torch.ones(9, 2, dtype=torch.bfloat16, device="tenon")
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        call(table, put(torch.tensor([1, index]))).cpu()


@pytest.mark.parametrize("label", [-1, 1 << 17])
def test_a_bad_target_of_large_logits_is_refused(label):
    logits = torch.zeros(4, 1 << 17, dtype=torch.bfloat16, device="tenon")
    with pytest.raises(IndexError, match="out of bounds"):
        F.nll_loss(logits, put(torch.tensor([0, label, 1, -100]))).item()


def add_one_by_one(x):
    total = x.new_zeros(())
    for term in x:
        total += term
    return total


@in_16_bits
@pytest.mark.filterwarnings("ignore:.*has no fake kernel")
@pytest.mark.parametrize("traceable", [False, True])
def test_an_unknown_operator_is_safe_by_default(dtype, traceable):
    with torch.library._scoped_library("tenon_test", "DEF") as library:
        library.define("total(Tensor[] parts) -> Tensor[]")
        library.impl("total", lambda parts: [*map(add_one_by_one, parts)], "CPU")
        library.define("total_into(Tensor x, Tensor(a!) out) -> ()")
        library.impl("total_into", lambda x, out: (out.copy_(add_one_by_one(x)), None)[1], "CPU")
        if traceable:
            library.impl("total", lambda parts: [x.new_empty(()) for x in parts], "Meta")
        ones = torch.ones(4096, dtype=dtype, device="tenon")
        (total,), out = torch.ops.tenon_test.total([ones]), ones.new_zeros(())
        torch.ops.tenon_test.total_into(ones, out)
    assert (total.dtype, total.item(), out.item()) == (dtype, 4096, 4096)


def test_another_librarys_meta_kernel_gives_the_dtypes_of_its_results():
    kernels = {
        "both(Tensor x, Tensor scale) -> (Tensor, Tensor)": lambda x, scale: (
            add_one_by_one(x),
            x.float() * scale,
        ),
        "halve(Tensor(a!) x) -> Tensor": lambda x: x.div_(2).float().sum(),
        "bits(Tensor x) -> Tensor": lambda x: x.view(torch.int16).clone(),
    }
    with torch.library._scoped_library("tenon_test", "DEF") as library:
        for schema, kernel in kernels.items():
            name = library.define(schema)
            library.impl(name, kernel, "CPU")
            library.impl(name, kernel, "Meta")
        ones = torch.ones(300, dtype=torch.bfloat16, device="tenon")
        total, scaled = torch.ops.tenon_test.both(ones, put(torch.tensor([0.1])))
        assert torch.ops.tenon_test.bits(ones).tolist() == [0x3F80] * 300
        assert_matches(torch.ops.tenon_test.halve(ones), torch.tensor(150.0))
        assert ones.tolist() == [0.5] * 300
    assert_matches(total, torch.tensor(300, dtype=torch.bfloat16), rtol=0, atol=0)
    assert_matches(scaled, torch.full((300,), 0.1))


@once
@pytest.mark.parametrize("isa", ["ALL", "AVX512_CORE_VNNI", "AVX512_CORE", "AVX2"])
def test_a_product_keeps_an_infinity_on_every_instruction_set(isa):
    code = """
        import torch, torch_tenon

        for dtype in (torch.bfloat16, torch.float16):
            for terms in (1, 2, 7, 65):
                a = torch.ones(32, terms, dtype=dtype, device="tenon")
                b = a.clone()
                a[:, -1] = torch.inf
                print(bool((a @ b.T).isposinf().all() and (b @ a.T).isposinf().all()))
    """
    assert run_python(code, ONEDNN_MAX_CPU_ISA=isa).stdout.split() == ["True"] * 8
