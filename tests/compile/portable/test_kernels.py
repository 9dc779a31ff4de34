"""The kernels that torch.compile writes for a driver with a compiler, against float64."""

import logging
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from tests.ops.compare import needs_compiler, tensors_in, transplant
from tests.support import assert_matches, put, ramp
from torch_tenon import _C

pytestmark = needs_compiler

sweep = pytest.mark.sweep


def operators():
    return {row.op for row in torch.tenon.op_stats() if not row.op.startswith("fused")}


def launches():
    return _C.ops.portable_counts()["launches"]


def exactly(function, *inputs):
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
    return tensors_in(function(*wide))


def check(function, *inputs, compiled=None, only_fused=True, rtol=1e-5, atol=1e-5):
    given = transplant(inputs, "tenon")
    compiled = compiled or torch.compile(function, fullgraph=True, dynamic=False)
    compiled(*given)  # The compiler itself runs operators, to fold constants.
    torch.tenon.reset_op_stats()
    got = tensors_in(compiled(*given))
    assert not (only_fused and operators()), operators()
    for ours, want in zip(got, exactly(function, *inputs), strict=True):
        want = want.to(ours.dtype) if want.is_floating_point() else want
        assert_matches(ours, want, rtol=rtol, atol=atol, equal_nan=True)
    return got


def test_a_norm_and_its_neighbours_are_one_launch():
    def function(x, residual, weight):
        return F.gelu(F.layer_norm(x + residual, (384,), weight)).softmax(-1)

    inputs = torch.randn(50, 384), torch.randn(50, 384), torch.randn(384)
    compiled, given = torch.compile(function), transplant(inputs, "tenon")
    check(function, *inputs, compiled=compiled)
    before = launches()
    compiled(*given)
    assert launches() == before + 1


def test_the_functions_that_are_series_are_accurate_everywhere():
    sizes = torch.cat([torch.logspace(-30, 30, 20_000), torch.linspace(0, 10, 200_000)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])
    check(lambda t: (t.erf(), t.tanh(), t.sigmoid(), t.exp()), x, rtol=6e-7, atol=1e-37)


def statistics(x, dim):
    deviation, mean = torch.std_mean(x, dim)
    return (
        x.sum(dim),
        x.amax(dim),
        x.argmin(dim),
        (x > 9).any(dim),
        deviation,
        x - mean.unsqueeze(dim),
    )


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3, 1_000_003), 1),
        ((70_001, 37), 0),
        pytest.param((1000, 9), 1, marks=sweep),
        pytest.param((5, 600, 301), 1, marks=sweep),
        pytest.param((1_000_003, 3), 0, marks=sweep),
        pytest.param((20_000_000,), 0, marks=sweep),
    ],
)
def test_reductions_of_any_size(shape, dim):
    # Far from 0, where a long sum's rounding errors all lean one way, and with many ties.
    check(lambda x: statistics(x, dim), (torch.randn(shape) * 4).round() / 4 + 5.1)


@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_of_what_is_not_finite(dim):
    x = torch.randn(40, 40)
    x[3, 5], x[7, 9], x[7, 30], x[20, 9], x[11, 11] = math.inf, *[math.nan] * 3, -math.inf
    x[13], x[:, 13] = -math.inf, -math.inf
    check(lambda t: (t.sum(dim), t.amax(dim), t.argmax(dim), t.argmin(dim), t.var(dim)), x)


def moves(x, row):
    rolled = torch.cat([-x[..., 3:], x[..., :3]], -1) * row
    padded = F.pad(x, (2, 1, 1, 0), value=7).transpose(0, 2).flatten(1)
    return rolled, padded + 1, x.flatten()[::3] * 2, x.mean(1), x.log_softmax(2) / x.shape[1] ** 0.5


def test_one_graph_serves_every_shape():
    compiled = torch.compile(moves, dynamic=True, fullgraph=True)
    for shape in ((4, 5, 6), (2, 300, 70), (33, 3, 5000)):
        check(moves, torch.randn(shape), torch.randn(shape[2]), compiled=compiled)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@sweep
@pytest.mark.parametrize("seed", range(40))
def test_random_views_and_reductions(seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 6, 8, 12, 20, 64]) for _ in range(4)]
    order, dims = draw.sample(range(4), 4), draw.sample(range(4), draw.randint(1, 3))
    step, shift, split = draw.randint(1, 3), draw.randint(0, 9), draw.randint(1, 3)

    def function(x, y):
        mixed = x.permute(order).flatten().roll(shift).view(shape) + y[..., ::step][..., : shape[3]]
        centred = mixed - mixed.mean(dims, keepdim=True)
        flat = centred.flatten(0, split - 1).flatten(1)
        return (
            centred.square().sum(dims),
            flat.softmax(0),
            flat.cos().amin(1),
            mixed.argmax(dims[0]),
        )

    inputs = torch.randn(shape), torch.randn(shape[1], 1, 3 * shape[3])
    compiled = torch.compile(function, dynamic=seed % 4 == 0, fullgraph=True)
    check(function, *inputs, compiled=compiled, only_fused=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=sweep)])
def test_16_bit_results_are_rounded_once(dtype):
    def function(x, weight):
        return x.sum(0), x.var(1), F.silu(x) * weight + 0.1

    inputs = torch.rand(5000, 300).to(dtype), torch.rand(300).to(dtype)
    got = check(function, *inputs, rtol=torch.finfo(dtype).eps, atol=0)
    assert {each.dtype for each in got} == {dtype}


def test_moving_elements_keeps_their_bits():
    def function(bits):
        halves, eighths = bits.view(torch.bfloat16), bits.view(torch.float8_e5m2)
        return torch.cat([halves.flip(0), halves]).view(torch.int16), eighths[::2].clone()

    bits = torch.arange(-(2**15), 2**15).short()
    for got, want in zip(torch.compile(function)(put(bits)), function(bits), strict=True):
        assert torch.equal(got.cpu().view(torch.uint8), want.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.int8, pytest.param(torch.int64, marks=sweep)])
def test_integers_wrap_and_divide_as_in_torch(dtype):
    def function(a, b):
        return a * b > 0, a + b < a, -a, a.abs(), a // b, a % b, a.fmod(b), a << 3, a >> 2, a.sum()

    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min + 1, -7, -2, -1, 1, 2, 7, limits.max], dtype=dtype)
    check(function, edges[:, None], edges, rtol=0, atol=0)


def test_random_numbers_have_their_distributions():
    @torch.compile(fullgraph=True)
    def draw(x):
        return torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, -3, 7), F.dropout(x)

    x = torch.ones(400, 1000, device="tenon")
    torch.tenon.manual_seed(5)
    first, second = torch.stack(draw(x)).cpu().flatten(1), torch.stack(draw(x)).cpu().flatten(1)
    assert first.mean(1).tolist() == pytest.approx([0.5, 0, 1.5, 1], abs=0.02)
    assert first.var(1).tolist() == pytest.approx([1 / 12, 1, 8.25, 1], rel=0.01)
    assert first[2].unique().tolist() == list(range(-3, 7))
    neighbours = torch.cat([first, second, first.roll(1, 1), first.roll(4, 1)])
    assert (neighbours.corrcoef() - torch.eye(16)).abs().max() < 0.01
    torch.tenon.manual_seed(5)
    assert torch.equal(torch.stack(draw(x)).cpu().flatten(1), first)


def raises_at_the_next_wait(kind, message, function, *inputs):
    with pytest.raises(kind, match=message):  # noqa: PT012
        function(*inputs)
        torch.tenon.synchronize()


def test_an_index_out_of_range_is_reported_and_touches_nothing():
    def look_up(table, index):
        return table[index].sum(1)

    def assign(table, index):
        table[index] = 9

    table, compiled = put(ramp(5, 8)), torch.compile(look_up)
    assert_matches(compiled(table, put(torch.tensor([4, -5]))), ramp(5, 8)[[4, 0]].sum(1))
    for wrong in (5, -6, 2**40):
        message = f"fused_index_sum: index {wrong} is out of bounds for a dimension of size 5"
        raises_at_the_next_wait(IndexError, message, compiled, table, put(torch.tensor([1, wrong])))
    wrong = put(torch.tensor([1, 3]))
    raises_at_the_next_wait(IndexError, "index 3 is out", torch.compile(assign), table[:3], wrong)
    assert_matches(table, ramp(5, 8).index_fill(0, torch.tensor(1), 9))


def test_other_wrong_values_are_reported():
    @torch.compile
    def function(a, b):
        torch._assert_async((a < 9).all(), "a is too large")
        return a // b

    one, zero = put(torch.tensor([1, 2])), put(torch.tensor([1, 0]))
    assert_matches(function(one, one), torch.tensor([1, 1]))
    raises_at_the_next_wait(RuntimeError, "ZeroDivisionError", function, one, zero)
    raises_at_the_next_wait(RuntimeError, "a is too large", function, one * 9, one)


def test_numbers_and_cpu_scalars_are_arguments():
    def function(x, scalars, number):
        return x * scalars[1] + number

    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    for number in (0.3, 1.7, -2.5):
        x, scalars = torch.randn(5), torch.randn(3)
        assert_matches(compiled(put(x), scalars, number), function(x, scalars, number))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_sizes_and_numbers_that_depend_on_the_data():
    def function(x):
        chosen = x[x > 0]
        return chosen.exp().sum(), torch.cat([chosen * 2, x]) + 1, x * x[0].item()

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        compiled = torch.compile(function, fullgraph=True)
        for x in (torch.randn(50), -torch.rand(50)):
            check(function, x, compiled=compiled, only_fused=False)


def test_a_tensor_is_read_before_another_kernel_overwrites_it():
    def function(x, y):
        sums = x.sum(0)
        x.copy_(y * 2)
        return sums

    x, y = torch.randn(300, 400), torch.randn(300, 400)
    ours = put(x)
    assert_matches(torch.compile(function)(ours, put(y)), x.sum(0), rtol=1e-4, atol=1e-4)
    assert_matches(ours, y * 2)


def test_independent_reductions_of_several_loops():
    def function(*tensors):
        return [each.logsumexp(-1) * number for number, each in enumerate(tensors, 2)]

    check(function, torch.randn(12), torch.randn(12), torch.randn(3, 100))


def test_lists_are_read_and_written_in_order():
    def function(a, b, y):
        scale, difference = y.sin().exp(), torch._foreach_sub(a, b)
        torch._foreach_add_(a, b)
        torch._foreach_add_(b, difference)
        return scale, torch._foreach_mul(a, [scale] * 3), b

    given = [*torch.randn(3, 50_000)], [*torch.randn(3, 50_000)], torch.randn(50_000)
    ours = tree_map_only(torch.Tensor, put, given)
    for got, want in zip(
        tensors_in(torch.compile(function)(*ours)), exactly(function, *given), strict=True
    ):
        assert_matches(got, want.float())


def test_remainders_of_indices_have_their_signs():
    def function(x):
        places = torch.arange(50, device=x.device) - 7
        return places.fmod(5), places % 5, places // 5, (places + 7).fmod(-5), places % -5

    check(function, torch.ones(1))


def test_all_loops_agree_on_a_16_bit_value():
    def function(a, b):
        scores = a * b
        return scores, scores.softmax(-1)

    a, b = (torch.randn(2, 8, 300) * 300).bfloat16()
    scores, weights = torch.compile(function)(put(a), put(b))
    assert_matches(weights, scores.cpu().double().softmax(-1).bfloat16())


def test_a_sum_that_was_compiled_short_is_accurate_when_long():
    compiled = torch.compile(lambda x: x.sum(), dynamic=True)
    for count in (10, 20_000_000):
        total = compiled(torch.full([count], 0.1, device="tenon")).item()
        assert total == pytest.approx(count / 10, rel=1e-5)


def test_what_the_dialect_lacks_stays_an_operator():
    def function(x, index):
        special = torch.special.i0(x.cos()).exp().cumsum(0)
        return special.index_add(0, index, x).sin() * 2, torch.rand_like(x).digamma().isnan()

    check(function, torch.rand(6, 4), torch.tensor([0, 2, 2, 5, 0, 2]), only_fused=False)
    assert {op.split(".")[0] for op in operators()} >= {"aten::i0", "aten::cumsum"}
    assert not any(name in op for op in operators() for name in ("sin", "cos", "exp"))


@sweep
def test_more_tensors_than_a_kernel_can_take(caplog):
    def function(tensors):
        return sum(tensors), [each * tensors[0] for each in tensors], torch.stack(tensors)

    with caplog.at_level(logging.DEBUG, "torch_tenon"):
        check(function, list(torch.randn(150, 40)), only_fused=False)
    assert not [each for each in caplog.records if each.name.startswith("torch_tenon")]


@sweep
def test_more_elements_than_32_bits_count():
    def function(x, y):
        return (x[:, None] == y).sum(), (x[:, None] * y).argmax()

    x, y = torch.arange(70_000), torch.arange(65_000)
    count, place = torch.compile(function)(put(x), put(y))
    assert (count.item(), place.item()) == (65_000, 70_000 * 65_000 - 1)


@pytest.mark.parametrize("shape", [(3, 683), (5, 2049)])
def test_updates_in_place_reach_each_element_once(shape):
    def function(x, y):
        x.add_(1)
        y.sub_(y.sum(1, keepdim=True))

    x, y = ramp(*shape), torch.ones(shape)
    ours = put(x), put(y)
    torch.compile(function, dynamic=False)(*ours)
    assert_matches(ours[0], x + 1, rtol=0, atol=0)
    assert_matches(ours[1], y - shape[1], rtol=0, atol=0)
