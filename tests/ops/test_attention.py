"""The ways into fused attention, against its definition in float64."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from tests.ops.attention import KINDS, attend, attention_inputs
from tests.support import assert_matches, needs_torchscript, put

in_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
LAYOUTS = {
    "contiguous": lambda x: x,
    "by position": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
}


def on_device(options):
    return {name: put(each) if torch.is_tensor(each) else each for name, each in options.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients_are_right_and_laid_out_as_traced(kind, layout):
    inputs, options = attention_inputs(kind)

    def run(inputs, options):
        inputs = [LAYOUTS[layout](each).requires_grad_() for each in inputs]
        out = F.scaled_dot_product_attention(*inputs, **options)
        assert out.stride() == inputs[0].stride()
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    torch.tenon.reset_op_stats()
    got = run(map(put, inputs), on_device(options))
    assert not [row.op for row in torch.tenon.op_stats() if "softmax" in row.op]
    exact = [each.double().requires_grad_() for each in inputs]
    want = attend(*exact, **options)
    for ours, theirs in zip(
        got, (want, *torch.autograd.grad(want.square().sum(), exact)), strict=True
    ):
        assert_matches(ours, theirs.float(), rtol=1e-4, atol=1e-4)
    with FakeTensorMode(allow_non_fake_inputs=True):
        traced = run(map(put, inputs), on_device(options))
    assert [each.shape for each in got] == [each.shape for each in traced]
    if kind != "grouped with a mask":  # Which is traced as other operators.
        assert [each.stride() for each in got] == [each.stride() for each in traced]


@pytest.mark.parametrize("kind", KINDS)
def test_float64_has_the_derivatives_of_the_math_backend_as_on_cuda(kind):
    inputs, options = attention_inputs(kind)
    if (mask := options.get("attn_mask")) is not None and mask.is_floating_point():
        options["attn_mask"] = mask.double()

    def derivatives(function, inputs):
        leaves = [each.double().requires_grad_() for each in inputs]
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
        plain = tuple(each.detach() for each in leaves)
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(plain[0], plain[0].cos()), *plain[1:])
            tangent = forward_ad.unpack_dual(dual).tangent
        gradient = torch.func.grad(lambda *x: function(*x).square().sum())
        return *first, *second, tangent, torch.func.jvp(gradient, plain, plain)[1]

    ours = partial(F.scaled_dot_product_attention, **on_device(options))
    got, want = derivatives(ours, map(put, inputs)), derivatives(partial(attend, **options), inputs)
    for found, exact in zip(got, want, strict=True):
        assert_matches(found, exact)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("dtype", "dropout"), [(torch.float64, 0.0), (torch.float32, 0.5)])
def test_the_fused_operator_refuses_to_lose_its_biass_gradient(dtype, dropout, create_graph):
    x, bias = (put(torch.randn(1, 1, 8, 8, dtype=dtype)).requires_grad_() for _ in range(2))
    out = torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, bias, True, dropout)[0]
    with pytest.raises(NotImplementedError, match="no gradient for its bias"):
        torch.autograd.grad(out.sum(), (x, bias), create_graph=create_graph, allow_unused=True)


@pytest.mark.parametrize("kind", ["plain", "boolean mask"])
def test_inference_mode_and_vmap(kind):
    inputs, options = attention_inputs(kind)
    want, ours, options = attend(*inputs, **options), [*map(put, inputs)], on_device(options)
    with torch.inference_mode():
        assert_matches(F.scaled_dot_product_attention(*ours, **options), want)
    mapped = torch.vmap(lambda q: F.scaled_dot_product_attention(q, *ours[1:], **options))
    assert_matches(mapped(ours[0].expand(2, *ours[0].shape))[1], want)


def test_the_flop_counter_sees_attention():
    x = torch.ones(2, 3, 16, 8, device="tenon")
    with FlopCounterMode(display=False) as counter:
        F.scaled_dot_product_attention(x, x, x)
    assert counter.get_total_flops() == 2 * 2 * (2 * 3 * 16 * 16 * 8)


@in_16_bits
@pytest.mark.parametrize("padded", [False, True])
def test_an_encoder_in_eval_mode_follows_autocast(dtype, padded):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    first, encoder, x = (
        nn.Linear(16, 16),
        nn.TransformerEncoder(layer, 2).eval(),
        torch.randn(2, 5, 16),
    )
    padding = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    want = encoder(first(x), src_key_padding_mask=padding)
    with torch.autocast("tenon", dtype), torch.no_grad():
        got = encoder.tenon()(
            first.tenon()(put(x)), src_key_padding_mask=put(padding) if padded else None
        )
    assert_matches(got, want, rtol=0.05, atol=0.05)


def test_multi_head_attention_follows_autocast_when_compiled_too():
    attention = nn.MultiheadAttention(16, 2, batch_first=True, device="tenon").eval()
    x = torch.randn(2, 5, 16, device="tenon")
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        want = attention(x, x, x)[0].cpu()
        with torch.autocast("tenon", torch.bfloat16):
            for each in (attention, compiled):
                assert_matches(each(x, x, x)[0], want.bfloat16(), rtol=0.02, atol=0.02)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_multi_head_attention_can_be_scripted():
    attention, x = nn.MultiheadAttention(16, 2).eval(), torch.randn(5, 2, 16)
    want = attention(x, x, x)[0]
    assert_matches(torch.jit.script(attention.tenon())(*[put(x)] * 3)[0], want)


def test_float16_scores_do_not_overflow_in_eval_mode():
    # Equal tokens get equal weights, however large their scores are.
    exact = nn.MultiheadAttention(128, 2, batch_first=True).half().double().eval()
    x = (torch.randn(128) * 1000).half().repeat(1, 4, 1)
    with torch.no_grad():
        got = copy.deepcopy(exact).to("tenon", torch.half)(*[put(x)] * 3, need_weights=False)[0]
    assert_matches(got.double(), exact(*[x.double()] * 3)[0], rtol=0.01, atol=10)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_over_a_jagged_batch_in_bfloat16():
    rows = [torch.randn(length, 2, 8).bfloat16() for length in (3, 18)]
    batch = torch.nested.nested_tensor(rows, layout=torch.jagged, device="tenon").transpose(1, 2)
    for got, row in zip(
        F.scaled_dot_product_attention(batch, batch, batch).unbind(), rows, strict=True
    ):
        x = row.transpose(0, 1)[None].double()
        assert_matches(got.double(), attend(x, x, x)[0], rtol=0.04, atol=0.04)
