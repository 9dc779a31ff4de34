"""Fused attention drops what the math backend drops, so a resumed run draws the same numbers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.ops.attention import (
    KINDS,
    assert_all_close,
    attend_where,
    attention_inputs,
    band,
    peak_memory,
    with_gradients,
)
from tests.support import once, put
from torch_tenon import patches

SEED = 2**63 + 12345
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


def seeded(function, *args):
    """Also gives the state in which it leaves the generator."""
    torch.manual_seed(SEED)
    torch.tenon.default_generators[0].set_offset(2**34 - 40)
    return function(*args), torch.tenon.get_rng_state()


def fused(function, inputs):
    torch.tenon.reset_op_stats()
    results = with_gradients(function, inputs)
    assert not [row.op for row in torch.tenon.op_stats() if "softmax" in row.op]
    return results


def inputs_of(batch, heads, groups, queries, keys, size, dtype=torch.float32):
    shapes = [(batch, heads, queries, size)] + 2 * [(batch, groups, keys, size)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def check_against_float64(function, inputs, allowed, p):
    """The reference takes its mask from dropout on all the weights, as the math backend does."""
    weights = torch.ones(*inputs[0].shape[:3], inputs[1].size(2), device="tenon")
    kept, after = seeded(lambda: F.dropout(weights, p).cpu() != 0)
    got, state = seeded(fused, function, map(put, inputs))
    want = with_gradients(
        lambda *x: attend_where(*x, allowed, factors=kept.double() / (1 - p))[0],
        [each.double() for each in inputs],
    )
    assert_all_close(got, want)
    assert torch.equal(state, after)


@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_with_the_math_backend(kind):
    inputs, options = attention_inputs(kind)
    options = {name: put(each) if torch.is_tensor(each) else each for name, each in options.items()}
    function = functools.partial(F.scaled_dot_product_attention, dropout_p=0.3, **options)
    got, state = seeded(fused, function, map(put, inputs))
    with sdpa_kernel(SDPBackend.MATH):
        want, after = seeded(with_gradients, function, map(put, inputs))
    assert_all_close(got, want)
    assert torch.equal(state, after)


@pytest.mark.parametrize(
    ("sizes", "dtype", "causal"),
    [
        ((1, 1, 1, 1, 1, 1), torch.float32, False),
        ((2, 2, 1, 3, 7, 8), torch.float64, False),
        ((1, 2, 2, 33, 33, 8), torch.float16, True),
        # Several blocks of queries, whose rows start anywhere in a Philox counter.
        ((2, 4, 2, 301, 531, 4), torch.float32, True),
        sweep((2, 4, 2, 531, 601, 8), torch.bfloat16, False),
        sweep((2, 4, 4, 601, 531, 8), torch.float64, True),
        sweep((2, 12, 12, 512, 512, 64), torch.float32, False),
        sweep((1, 4, 1, 2048, 2048, 64), torch.bfloat16, True),
    ],
    ids=str,
)
def test_results_and_gradients(sizes, dtype, causal):
    options = {"dropout_p": 0.1, "is_causal": causal, "enable_gqa": True}
    allowed = torch.ones(sizes[3:5], dtype=torch.bool)
    check_against_float64(
        functools.partial(F.scaled_dot_product_attention, **options),
        inputs_of(*sizes, dtype),
        allowed.tril() if causal else allowed,
        0.1,
    )


@pytest.mark.parametrize("lengths", [(9, 12), sweep((700, 650))], ids=str)
def test_a_padded_batch_under_autocast(lengths):
    inputs = inputs_of(2, 4, 4, *lengths, 8, torch.bfloat16)
    allowed = torch.arange(lengths[1]) < torch.tensor([lengths[1] - 3, 0]).view(2, 1, 1, 1)

    @torch.autocast("tenon", torch.bfloat16)
    def function(*inputs):
        return F.scaled_dot_product_attention(*[x.float() for x in inputs], put(allowed), 0.2)

    check_against_float64(function, inputs, allowed, 0.2)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("p", [0, 0.25])
@pytest.mark.parametrize("lengths", [(1, 9), (20, 45), (45, 20), sweep((600, 900))], ids=str)
def test_a_lower_right_causal_bias(lengths, p):
    def function(*inputs):
        bias = causal_lower_right(*lengths)
        return F.scaled_dot_product_attention(*inputs, bias, p, enable_gqa=True)

    check_against_float64(function, inputs_of(2, 4, 2, *lengths, 8), band(*lengths, right=0), p)


def test_a_lower_right_causal_bias_needs_no_mask_only_with_its_patch():
    query, key, value = map(put, inputs_of(1, 1, 1, 20, 45, 8))

    def makes_a_mask():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            F.scaled_dot_product_attention(query, key, value, causal_lower_right(20, 45))
        return any(event.name == "aten::tril" for event in profile.events())

    assert not makes_a_mask()
    with patches.disabled("causal_lower_right"):
        assert makes_a_mask()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(reentrant):
    function = functools.partial(F.scaled_dot_product_attention, dropout_p=0.5)
    inputs = inputs_of(1, 2, 2, 20, 20, 8)

    def step(wrap):
        ours = [put(each).requires_grad_() for each in inputs]
        wrap(*ours).square().sum().backward()
        return [each.grad for each in ours]

    want, after = seeded(step, function)
    got, state = seeded(step, functools.partial(checkpoint, function, use_reentrant=reentrant))
    assert_all_close(got, want)
    assert torch.equal(state, after)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_the_fused_operators_lack_takes_the_math_backend():
    x = put(torch.randn(1, 2, 5, 8))

    def attend(query, p=0.5):
        return F.scaled_dot_product_attention(query, x, x, dropout_p=p)

    assert not attend(x, p=1).any()
    want = seeded(attend, x)[0]
    mapped = torch.vmap(attend, randomness="same")
    assert_all_close([seeded(mapped, x.expand(3, *x.shape))[0][2]], [want])
    assert_all_close([seeded(torch.func.jvp, attend, (x,), (x,))[0][0]], [want])
    with pytest.raises(RuntimeError, match=r"dropout probability in \[0, 1\), but got -1"):
        torch.ops.aten._scaled_dot_product_flash_attention(x, x, x, -1)


@pytest.mark.parametrize("length", [pytest.param(512, marks=once), sweep(1024)])
def test_memory_is_linear_in_the_length(length):
    def peak(length):
        x = torch.randn(1, 4, length, 8, device="tenon", requires_grad=True)
        return peak_memory(
            lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum().backward()
        )

    assert peak(4 * length) <= 5 * peak(length)


@pytest.mark.parametrize("kind", [*KINDS, "lower right"])
def test_a_gradient_penalty_is_the_math_backends(kind):
    inputs, options = attention_inputs("causal with more keys" if kind == "lower right" else kind)
    options = {name: put(x) if torch.is_tensor(x) else x for name, x in options.items()}
    if kind == "lower right":
        options = {"attn_mask": causal_lower_right(inputs[0].size(2), inputs[1].size(2))}

    def loss(*tensors):
        return F.scaled_dot_product_attention(*tensors, dropout_p=0.3, **options).square().sum()

    def penalty(*tensors):
        slopes = torch.autograd.grad(loss(*tensors), tensors, create_graph=True)
        return torch.cat([each.flatten() for each in slopes])

    def transformed(query, *others):
        return [torch.func.grad(lambda x: torch.func.grad(loss)(x, *others).square().sum())(query)]

    def both(tensors):
        return *with_gradients(penalty, tensors), *transformed(*tensors)

    got, _ = seeded(both, [put(x) for x in inputs])
    with sdpa_kernel(SDPBackend.MATH):
        want, _ = seeded(both, [put(x.double()) for x in inputs])
    assert_all_close(got, want)


def attend(*tensors, **options):
    return F.scaled_dot_product_attention(*tensors, dropout_p=0.3, **options)


def under_a_selective_checkpoint(query, key, value):
    aten, bias = torch.ops.aten, causal_lower_right(query.size(2), key.size(2))
    saved = aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_efficient_attention
    policy = functools.partial(create_selective_checkpoint_contexts, [op.default for op in saved])

    def region(*tensors):
        return F.dropout(attend(*tensors) + attend(*tensors, attn_mask=bias)).square()

    return checkpoint(region, query, key, value, use_reentrant=False, context_fn=policy)


def for_each_sample(query, key, value):
    slope = torch.func.grad(lambda x: attend(x, key, value).square().sum())
    return torch.vmap(slope, randomness="different")(torch.stack([query] * 3))


def with_a_row_hidden_by_a_number(query, key, value):
    mask = query.new_full((query.size(2), key.size(2)), -1e9).triu_()
    return attend(query, key, value, attn_mask=mask)


def with_the_result_and_the_mask_changed(query, key, value):
    by_position = query.transpose(1, 2).contiguous().transpose(1, 2)
    mask = torch.arange(key.size(2), device="tenon").sin().view(1, 1, 1, -1)
    out = attend(by_position, key, value, attn_mask=mask)
    mask.zero_()
    out += 1
    return F.dropout(out).view(-1)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(
    "program",
    [
        under_a_selective_checkpoint,
        for_each_sample,
        with_a_row_hidden_by_a_number,
        with_the_result_and_the_mask_changed,
    ],
)
def test_programs_see_no_difference_from_the_math_backend(program):
    inputs = [put(x) for x in inputs_of(2, 2, 2, 20, 28, 8)]
    got, state = seeded(with_gradients, program, inputs)
    with sdpa_kernel(SDPBackend.MATH):
        want, after = seeded(with_gradients, program, inputs)
    assert_all_close(got, want)
    assert torch.equal(state, after)


def test_a_sequence_that_a_number_hides_wholly_has_its_gradients():
    mask = torch.zeros(2, 1, 1, 28).index_fill(0, torch.tensor(1), -1e9)
    function = functools.partial(attend, attn_mask=put(mask))
    check_against_float64(function, inputs_of(2, 2, 2, 20, 28, 8), torch.ones(20, 28) > 0, 0.3)
