"""Dropout, lower right masks and packed sequences under torch.compile."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from tests import ranks
from tests.ops.attention import assert_all_close, attend_where, band, with_gradients
from tests.portable.opencl import needs_pocl
from tests.support import once, put
from torch_tenon import patches

pytestmark = [once, pytest.mark.timeout(900)]


def on(driver, body, *args):
    with ranks.Ranks(1, driver, backend=None, TENON_STAGING="quiet") as process:
        process.run(body, *args, timeout=800)


def seeded_step(function, inputs):
    """The result, the gradients, the generator's state, and whether attention was fused."""
    torch.manual_seed(5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = with_gradients(function, inputs)
    fused = any("attention_backward" in event.name for event in profile.events())
    return results, torch.tenon.get_rng_state(), fused


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, **options)


def attend(query, key, value, bias=None):
    return F.scaled_dot_product_attention(query, key, value, bias, 0.3, is_causal=bias is None)


def two_layers(query, key, value, bias):
    return attend(F.dropout(attend(query, key, value), 0.2), key, value, bias)


def like_the_math_backend(rank, world, model, length, checkpointed=False, dynamic=False):
    torch._inductor.config.fx_graph_cache = False  # It knows nothing of a patch that is off.
    inputs = [put(torch.randn(2, 4, length, 8)) for _ in range(3)]
    bias = put(torch.randn(length, length)) if model is two_layers else None

    def function(*inputs):
        run = functools.partial(checkpoint, model, use_reentrant=False) if checkpointed else model
        return run(*inputs, bias)

    got, state, fused = seeded_step(compiled(function, dynamic=dynamic), inputs)
    with sdpa_kernel(SDPBackend.MATH):
        want, after, also_fused = seeded_step(compiled(function, dynamic=dynamic), inputs)
    assert (fused, also_fused) == (True, False)
    assert_all_close(got, want)
    assert torch.equal(state, after)


@pytest.mark.sweep
@pytest.mark.parametrize("case", [(21,), (531,), (21, True), (21, False, True)], ids=str)
@pytest.mark.parametrize("driver", ["host", "unified", "sim3", "sim3-1.1"])
def test_dropout_is_that_of_the_compiled_math_backend(driver, case):
    on(driver, like_the_math_backend, two_layers, *case)


def like_inductor(rank, world):
    """With no queries and the identity for values, the result and a gradient show the mask."""
    torch._inductor.config.fx_graph_cache = False
    zeros, identity = put(torch.zeros(1, 2, 20, 20)), put(torch.eye(20).repeat(1, 2, 1, 1))
    inputs = [zeros, zeros, identity]
    torch.manual_seed(5)
    kept = compiled(lambda x: torch.rand_like(x) > 0.3)(zeros).cpu()
    after = torch.tenon.get_rng_state()
    want = with_gradients(
        lambda *x: attend_where(*x, band(20, 20, right=0), factors=kept / 0.7)[0],
        [each.cpu().double() for each in inputs],
    )
    got, state, fused = seeded_step(compiled(attend), inputs)
    assert fused
    assert_all_close(got, want)
    assert torch.equal(state, after)
    with patches.disabled("compile_attention_dropout"):
        assert not torch.allclose(seeded_step(compiled(attend), inputs)[0][0], got[0])


def test_dropout_has_the_numbers_of_inductors_cpp_code():
    on("host", like_inductor)


def test_two_calls_on_the_same_tensors_drop_different_weights():
    x = put(torch.randn(1, 2, 20, 8)).requires_grad_()

    def difference():
        return compiled(lambda x: attend(x, x, x) - attend(x, x, x), backend="aot_eager")(x)

    assert difference().any()
    if torch.__version__ < "2.14":  # By 2.16 torch keeps them apart itself.
        with patches.disabled("compile_attention_twice"):
            assert not difference().any()


def like_eager(rank, world):
    """A checkpoint repeats the dropout, which is the generator's where Inductor emits no C++."""
    inputs = [put(torch.randn(2, 4, 21, 8)) for _ in range(3)]
    want, after, _ = seeded_step(attend, inputs)
    for function in (attend, lambda *x: checkpoint(attend, *x, use_reentrant=False)):
        got, state, fused = seeded_step(compiled(function), inputs)
        assert fused
        assert_all_close(got, want)
        assert torch.equal(state, after)


@pytest.mark.sweep
@needs_pocl
def test_dropout_between_portable_kernels():
    on("opencl", like_eager)


def bands(rank, world):
    inputs = [torch.randn(30, 2, 8) for _ in range(3)]
    ends, bias = put(torch.tensor([0, 11, 30], dtype=torch.int32)), causal_lower_right(20, 30)

    def packed(query, key, value):
        aux = varlen.AuxRequest(lse=True)
        out, lse = varlen.varlen_attn(
            query * 2, key, value, ends, ends, 19, 19, window_size=(6, 0), return_aux=aux
        )
        return out.transpose(0, 1) + lse.detach()[..., None]

    def packed_exactly(query, key, value):
        allowed = torch.block_diag(band(11, 11, 6, 0), band(19, 19, 6, 0))
        out, lse = attend_where(*[x.transpose(0, 1) for x in (query * 2, key, value)], allowed)
        return out + lse.detach()[..., None]

    def by_head(query, key, value):
        return [x.transpose(0, 1)[None] for x in (query[:20], key, value)]

    def lower_right(*inputs):
        return F.scaled_dot_product_attention(*by_head(*inputs), bias)

    for ours, exact in [
        (packed, packed_exactly),
        (lower_right, lambda *x: attend_where(*by_head(*x), band(20, 30, right=0))[0]),
    ]:
        want = with_gradients(exact, [each.double() for each in inputs])
        for dynamic in (False, True):
            got, _, fused = seeded_step(compiled(ours, dynamic=dynamic), map(put, inputs))
            assert fused
            assert_all_close(got, want)
    if hasattr(varlen, "varlen_attn_out"):
        out, arguments = put(torch.empty(30, 2, 8)), (*map(put, inputs), ends, ends, 19, 19)
        compiled(varlen.varlen_attn_out)(out, *arguments)
        assert_all_close([out], [varlen.varlen_attn(*arguments)])


@pytest.mark.sweep
@pytest.mark.parametrize("driver", ["host", "sim3", pytest.param("opencl", marks=needs_pocl)])
def test_packed_sequences_and_a_lower_right_mask(driver):
    on(driver, bands)
