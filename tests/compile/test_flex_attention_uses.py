"""flex_attention with the rest of torch, with masks made by hand, and with bad input."""

import copy
import dataclasses
import functools
import math
import os
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention as flex
from torch.utils import checkpoint

from tests import ranks
from tests.compile.test_flex_attention import (
    CASES,
    Case,
    assert_close,
    causal,
    compare,
    documents,
    on,
    reference,
    runs,
    twins,
)
from tests.docs import blocks
from tests.portable.opencl import needs_pocl
from tests.support import once, run_python

pytestmark = [once, pytest.mark.timeout(900)]

USES = {}


def use(*, default=("host",), hows=("eager", "compiled")):
    """Makes a test of a function that takes `torch.compile`, or a stand-in that does nothing.

    It runs eagerly on the `default` drivers. The other runs are sweeps.
    """

    def add(body):
        USES[body.__name__] = body, default, hows
        return body

    return add


def uncompiled(function, **options):
    return function


def run_use(name, how):
    compiled = functools.partial(torch.compile, fullgraph=True)
    USES[name][0](compiled if how == "compiled" else uncompiled)


def inputs(batch=2, heads=2, queries=40, keys=None, size=8, **options):
    """Query, key and value on the device, and then on the CPU."""
    lengths = queries, keys or queries, keys or queries
    pairs = [twins(torch.randn(batch, heads, length, size), **options) for length in lengths]
    return zip(*pairs, strict=True)


def assert_trains_alike(got, ours, want, theirs, tolerance=2e-5):
    assert_close(got, want, tolerance)
    weights = torch.randn(got.shape).to(got.dtype)
    gradients = torch.autograd.grad(got, ours, weights.to(got.device))
    wanted = torch.autograd.grad(want, theirs, weights.double(), materialize_grads=True)
    for place, pair in enumerate(zip(gradients, wanted, strict=True)):
        assert_close(*pair, tolerance, f"gradient {place}")


def mask_of(mask_mod, queries=40, keys=None, block=16):
    return flex.create_block_mask(mask_mod, None, None, queries, keys or queries, "tenon", block)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="tenon")


@use()
def autocast(compile):
    ours, theirs = inputs()
    rounded = [each.detach().bfloat16().double().requires_grad_() for each in theirs]
    attend = compile(flex.flex_attention)
    with torch.autocast("tenon", torch.bfloat16):  # Around the backward pass too.
        out, aux = attend(*ours, block_mask=mask_of(causal), return_aux=flex.AuxRequest(lse=True))
        want, logsumexp, _ = reference(*rounded, None, causal)
        assert (out.dtype, aux.lse.dtype) == (torch.bfloat16, torch.float32)
        assert_close(aux.lse, logsumexp, 1e-5)  # So the scores were not rounded.
        assert_trains_alike(out, ours, want, rounded, 1.2e-2)


@use(default=(), hows=["compiled"])
def dynamic_shapes_and_captured_integers(compile):
    def make(window, length, bias):
        def score_mod(s, b, h, q, k):
            return s + bias[h, k] * (q - k + window) / length

        return score_mod, lambda b, h, q, k: (q >= k) & (q - k < window)

    def attend(query, key, value, bias, window, block_mask):
        score_mod, _ = make(window, query.size(2), bias)
        return flex.flex_attention(query, key, value, score_mod, block_mask)

    attend, compilations = compile(attend, dynamic=True), []
    for batch, length, window in ((3, 70, 21), (4, 90, 37), (5, 54, 19), (3, 120, 11)):
        ours, theirs = inputs(batch, queries=length)
        bias, wide_bias = twins(torch.randn(2, length))
        functions = make(window, length, wide_bias)
        block_mask = mask_of(functions[1], length)
        got, want = attend(*ours, bias, window, block_mask), reference(*theirs, *functions)[0]
        assert_trains_alike(got, (*ours, bias), want, (*theirs, wide_bias))
        compilations.append(counters["aot_autograd"]["total"])
    assert counters["stats"]["unique_graphs"] == 1
    assert len(set(compilations)) == 1


@use()
def captured_numbers_that_change(compile):
    def functions(cap, shift):
        return lambda s, b, h, q, k: cap * (s / cap).tanh() + (k == q + shift)

    attend = compile(flex.flex_attention)
    for cap, shift, scale in ((2.0, 3, 0.5), (0.5, -2, 0.25), (1.5, 0, 0.75), (2.5, 1, 0.75)):
        if torch.__version__ >= "2.14":  # A later torch refuses a captured float that changes.
            cap = 2.0
        ours, theirs = inputs()
        want = reference(*theirs, functions(cap, shift), None, scale)[0]
        assert_trains_alike(attend(*ours, functions(cap, shift), scale=scale), ours, want, theirs)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)
        self.distances = nn.Parameter(torch.randn(4, 8))

    def forward(self, x, mask):
        def score_mod(s, b, h, q, k):
            return s + self.distances[h, (q - k).clamp(0, 7)]

        heads = self.qkv(self.norm(x)).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        if x.device.type == "cpu":
            mixed = reference(*heads, score_mod, mask)[0]
        else:
            mixed = flex.flex_attention(*heads, score_mod, mask, enable_gqa=True)
        # Traced as a view, which is right only if the result is laid out as the query is.
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def _save_attention(context, op, *args, **kwargs):
    policy = checkpoint.CheckpointPolicy
    return (
        policy.MUST_SAVE if op is torch.ops.higher_order.flex_attention else policy.PREFER_RECOMPUTE
    )


@use()
def in_a_checkpointed_model(compile):
    selective = functools.partial(checkpoint.create_selective_checkpoint_contexts, _save_attention)

    def model(layers, x, document):
        def mask(b, h, q, k):
            return (q >= k) & (document[q] == document[k])

        if x.device.type == "cpu":
            return functools.reduce(lambda x, layer: layer(x, mask), layers, x)
        block_mask = flex.create_block_mask(mask, None, None, 50, 50, x.device, 16)
        x = checkpoint.checkpoint(layers[0], x, block_mask, use_reentrant=False)
        x = checkpoint.checkpoint(
            layers[1], x, block_mask, use_reentrant=False, context_fn=selective
        )
        return layers[2](x, block_mask)

    theirs = nn.ModuleList(Layer() for _ in range(3))
    ours, compiled = copy.deepcopy(theirs).to("tenon"), compile(model)
    theirs.double()
    for document in (documents(50, 20), documents(50, 5, 35)):
        x, wide = twins(torch.randn(2, 50, 32))
        got, want = compiled(ours, x, document.to("tenon")), model(theirs, wide, document)
        assert_trains_alike(got, [x, *ours.parameters()], want, [wide, *theirs.parameters()])


@use(hows=["eager"])
def results_have_the_strides_that_tracing_expects(compile):
    def layouts(backend, tensors):
        attend = torch.compile(flex.flex_attention, backend=backend)
        out = attend(*tensors, block_mask=block_mask)
        results = out, *torch.autograd.grad(out, tensors, torch.ones_like(out))
        return [each.stride() for each in results]

    def stock_layouts(tensors):
        from torch._higher_order_ops import flex_attention as operator
        from torch._higher_order_ops import flex_attention_backward as backward

        arguments = block_mask.as_tuple(), 1.0, {}
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
            fakes = [mode.from_tensor(each) for each in tensors]
            out, logsumexp, _ = operator(*fakes, None, *arguments)
            gradients = backward(*fakes, out, logsumexp, out, None, None, None, *arguments)
        return [each.stride() for each in (out, *gradients[:3])]

    block_mask = flex.create_block_mask(causal, 2, None, 5, 5, "tenon")
    for order, key_batch in (((0, 2, 1, 3), 2), ((2, 1, 0, 3), 1), ((3, 0, 2, 1), 2)):
        shapes = (2, 3, 5, 4), (key_batch, 3, 5, 4), (key_batch, 3, 5, 6)
        tensors = [torch.empty_permuted(shape, order, device="tenon") for shape in shapes]
        tensors = [each.normal_().requires_grad_() for each in tensors]
        assert layouts("eager", tensors) == stock_layouts(tensors)


@use(default=("host", "sim3", "opencl"))
def only_listed_blocks_are_read(compile):
    """They come in any order, and `mask_mod` has no say in a full one."""
    partial = ints([[[2, 0, 1]]]), ints([[[[4, 0, 9, 9, 9], [9] * 5, [2, 9, 9, 9, 9]]]])
    full = ints([[[1, 0, 2]]]), ints([[[[2, 9, 9, 9, 9], [9] * 5, [4, 0, 9, 9, 9]]]])
    states = torch.tensor([[1, 0, 2, 0, 1], [0] * 5, [2, 0, 1, 0, 2]])
    for counts, indices in (partial, full):
        indices.masked_fill_(torch.arange(5, device="tenon") >= counts[..., None], 1)

    def odd(b, h, q, k):
        return (q + k) % 2 == 1

    def expected(b, h, q, k):
        state = states[q // 8, k // 8]
        return (state == 2) | (state == 1) & odd(b, h, q, k)

    block_mask = flex.BlockMask.from_kv_blocks(*partial, *full, 8, odd, (22, 37))
    ours, theirs = inputs(queries=22, keys=37)
    with torch.no_grad():
        for each in ours[1:]:
            each[:, :, 8:16] = each[:, :, 24:32] = math.nan
    got = compile(flex.flex_attention)(*ours, block_mask=block_mask)
    assert_trains_alike(got, ours, reference(*theirs, None, expected)[0], theirs)


@use(default=(), hows=["eager"])
def random_masks_in_tiny_tiles(compile):
    """They cut the batch, the heads, the queries and the keys in every way."""
    from torch_tenon._compile.flex import _tiles

    pick = random.Random(0).choice
    for _ in range(60):
        batch, key_heads, group = pick([1, 2, 5]), pick([1, 2, 3]), pick([1, 2, 3])
        varies, block = pick(["", "", "b", "h", "bh"]), (pick([3, 8, 32]), pick([2, 8, 16]))
        shape = batch if "b" in varies else 1, key_heads * group if "h" in varies else 1, 20, 30
        states = torch.randint(pick([3, 30]), shape).expand(batch, key_heads * group, -1, -1)

        def mask(b, h, q, k, states, block=block):
            state = states[b, h, q // block[0], k // block[1]]
            return (state > 1) | (state == 1) & (q >= k)

        case = Case(
            lambda s, b, h, q, k, bias: s + bias[b, h, q - k],
            mask,
            learned=((batch, key_heads * group, 60),),
            given=lambda states=states: [states],
            batch=batch,
            heads=key_heads * group,
            queries=pick([1, 17, 50]),
            keys=pick([5, 33, 60]),
            key_batch=pick([1, batch]) if "b" in varies else None,
            key_heads=key_heads,
            block=block,
            mask_varies=varies,
            statistics=True,
        )
        scores = pick([500, 3000, 20000])
        sizes = {"_SCORES_ON_HOST": scores, "_SCORES_ELSEWHERE": scores}
        with mock.patch.multiple(_tiles, _QUERIES=16, _KEYS=24, _SHORT_RUN=10, **sizes):
            torch._dynamo.reset()
            compare(case, flex.flex_attention)


@use()
def blocks_with_no_function(compile):
    block_mask = flex.BlockMask.from_kv_blocks(
        ints([[[1, 1]]]), ints([[[[1, 0], [0, 1]]]]), BLOCK_SIZE=20
    )
    ours, theirs = inputs()
    want = reference(*theirs, None, lambda b, h, q, k: q // 20 != k // 20)[0]
    assert_trains_alike(compile(flex.flex_attention)(*ours, None, block_mask), ours, want, theirs)


@use()
def decoding_from_a_cache(compile):
    """The mask's tensors and the captured offset change in place between steps."""
    ours, theirs = inputs(queries=48, learned=False)
    want = reference(*theirs, None, causal)[0]
    offset, attend = (
        torch.zeros((), dtype=torch.int64, device="tenon"),
        compile(flex.flex_attention),
    )
    block_mask = flex.BlockMask.from_kv_blocks(
        ints([[[1]]]),
        ints([[[[0, 1, 2]]]]),
        BLOCK_SIZE=16,
        mask_mod=lambda b, h, q, k: q + offset >= k,
        seq_lengths=(1, 48),
    )
    for place in (0, 15, 16, 47):
        offset.fill_(place)
        block_mask.kv_num_blocks.fill_(place // 16 + 1)
        with torch.inference_mode():
            got = attend(ours[0][:, :, place, None], *ours[1:], block_mask=block_mask)
        assert_close(got, want[:, :, place, None], 2e-5)


@use(default=())
def paged_attention(compile):
    from torch.nn.attention.experimental._paged_attention import PagedAttention

    ours, theirs = inputs(queries=48, learned=False)
    pages = PagedAttention(8, 16, 2, device="tenon")
    for length in (16, 32, 48):  # In turns, so that no sequence's pages are adjacent.
        for batch in range(2):
            pages.reserve(torch.tensor(batch, device="tenon"), torch.tensor(length, device="tenon"))
    caches = [torch.full((1, 2, 128, 8), math.nan, device="tenon") for _ in range(2)]
    places = torch.arange(48, device="tenon").expand(2, 48)
    pages.assign(torch.arange(2, device="tenon"), places, *ours[1:], *caches)
    logical = flex.create_block_mask(causal, 2, None, 48, 48, "tenon", 16)

    def score_mod(s, b, h, q, k):
        return s + (k - q) / 16

    functions = pages.get_score_mod(score_mod), pages.convert_logical_block_mask(logical)
    got = compile(flex.flex_attention)(ours[0], *caches, *functions)
    assert_close(got, reference(*theirs, score_mod, causal)[0], 2e-5)


@use()
def some_gradients_only(compile):
    attend = compile(flex.flex_attention)
    for learned in (2, 3):
        ours, theirs = inputs(learned=False)
        bias, wide_bias = twins(torch.randn(40), learned=False)
        ours, theirs = (*ours, bias), (*theirs, wide_bias)
        wanted = ours[learned].requires_grad_(), theirs[learned].requires_grad_()
        got = attend(*ours[:3], lambda s, b, h, q, k, bias=bias: s + bias[k])
        want = reference(*theirs[:3], lambda s, b, h, q, k, bias=wide_bias: s + bias[k])[0]
        assert_trains_alike(got, wanted[:1], want, wanted[1:])
    ours, theirs = inputs()
    _, logsumexp = attend(*ours, return_lse=True)
    assert_trains_alike(logsumexp, ours, reference(*theirs)[1], theirs)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@use()
def gradients_that_the_function_defines(compile):
    def score_mod(s, b, h, q, k):
        return _StraightThrough.apply(s) + s.detach()

    compare(Case(score_mod), compile(flex.flex_attention))


@use()
def rows_of_huge_negative_scores(compile):
    """As padding gives, when a model masks by adding. Nothing flows back through those rows."""

    def score_mod(s, b, h, q, k):
        return torch.where(q < 30, s, -1.234e10 * (q - 29))

    ours, theirs = inputs()
    got = compile(flex.flex_attention)(*ours, score_mod)[:, :, :30]
    assert_trains_alike(got, ours, reference(*theirs)[0][:, :, :30], theirs)


@use()
def nan_reaches_its_row(compile):
    (query, key, value), _ = inputs(learned=False)
    query[:, :, 7, 0] = math.nan
    out = compile(flex.flex_attention)(query, key, value, block_mask=mask_of(causal))
    assert torch.equal(out.isnan().cpu(), (torch.arange(40) == 7)[:, None].expand(out.shape))


@use()
def no_batch_queries_or_keys(compile):
    for batch, queries, keys in ((0, 4, 4), (2, 0, 4), (2, 4, 0)):
        shapes = [(batch, 2, length, 8) for length in (queries, keys, keys)]
        tensors = [torch.ones(shape, device="tenon", requires_grad=True) for shape in shapes]
        out = compile(flex.flex_attention, dynamic=False)(*tensors)
        results = out, *torch.autograd.grad(out.sum(), tensors)
        assert [each.shape for each in results] == [shapes[0], *shapes]
        assert not any(each.any() for each in results)


@use(default=("sim3",))
def on_another_device_and_stream(compile):
    last = torch.tenon.device_count() - 1
    with torch.tenon.device(last), torch.tenon.stream(torch.tenon.Stream()):
        compare(CASES["scattered_blocks"], compile(flex.flex_attention))
        ours, theirs = inputs()
        torch.tenon.synchronize()
    got = compile(flex.flex_attention)(*ours, CASES["constant_table"].score)
    assert got.device.index == last
    assert_trains_alike(got, ours, reference(*theirs, CASES["constant_table"].score)[0], theirs)


@use(default=())
def memory_is_linear_in_the_length(compile):
    attend, peaks = compile(flex.flex_attention), []
    for length in (2304, 9216):  # Even the shorter has more scores than a tile.
        ours, _ = inputs(1, 1, length, size=4)
        before = torch.tenon.memory_allocated()
        torch.tenon.reset_peak_memory_stats()
        attend(*ours).sum().backward()
        peaks.append(torch.tenon.max_memory_allocated() - before)
    assert peaks[1] < 2 * peaks[0]


@use(default=("opencl",))
def nothing_is_staged(compile):
    case = CASES["everything"]
    torch.tenon.reset_op_stats()
    compare(case, compile(flex.flex_attention))
    staged = {row.op for row in torch.tenon.op_stats() if row.route == "staged"}
    # Making the mask sorts, for which sim has no kernel.
    assert staged <= ({"aten::sort.stable"} if os.environ["TENON_DRIVER"] == "sim" else set())


@use(hows=["eager"])
def exported(compile):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(2, 40))

        def score_mod(self, s, b, h, q, k):
            return torch.where((q >= k) & (k != 3), s.float() + self.bias[h, q - k], -math.inf)

        def forward(self, *tensors):
            return flex.flex_attention(
                *tensors, lambda s, b, h, q, k: self.score_mod(s, b, h, q, k)
            )

    ours, theirs = inputs(learned=False)
    module = Attention()
    want = reference(*theirs, module.score_mod)[0]
    assert_close(torch.export.export(module.to("tenon"), ours).module()(*ours), want, 2e-5)


@use(hows=["eager"])
def the_switch_for_debugging(compile):
    seen = []

    def score_mod(s, b, h, q, k):
        seen.append(s.device.type)
        return s * 2

    ours, theirs = inputs(learned=False)
    with mock.patch.object(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True):
        got = flex.flex_attention(*ours, score_mod)
    assert seen == ["tenon"]
    assert_close(got, reference(*theirs, score_mod)[0], 2e-5)


@use(hows=["eager"])
def what_the_patches_mend(compile):
    from torch_tenon import patches

    ours, _ = inputs()
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        flex.flex_attention(*(each.cpu() for each in ours))
    if torch.__version__ < "2.14":
        with patches.disabled("flex_attention"), pytest.raises(ValueError, match="only supported"):
            flex.flex_attention(*ours)
        for body in (in_a_checkpointed_model, captured_numbers_that_change):
            with patches.disabled("flex_attention_gradient"), pytest.raises(RuntimeError):
                body(uncompiled)


@use()
def bad_input(compile):
    (query, key, value), _ = inputs(batch=3, queries=32, learned=False)
    short = torch.ones(5, device="tenon")

    def fails(message, *tensors, **options):
        torch._dynamo.reset()
        with pytest.raises(Exception, match=message):
            compile(flex.flex_attention)(*tensors or (query, key, value), **options).cpu()

    def listing(counts, indices):
        lists = ints(counts), ints(indices), *[None] * 6
        return flex.BlockMask((32, 32), *lists, (16, 16), flex.noop_mask)

    fails("lists block 2, but the keys have 2", block_mask=listing([[[1, 1]]], [[[[0], [2]]]]))
    fails("lists block -1", block_mask=listing([[[1, 1]]], [[[[0], [-1]]]]))
    fails("counts 2 blocks in a row", block_mask=listing([[[1, 2]]], [[[[0], [1]]]]))
    fails(r"are \(1, 1, 1\), but the query needs", block_mask=listing([[[1]]], [[[[0]]]]))
    fails(r"are \(2, 1, 2\)", block_mask=flex.create_block_mask(causal, 2, 1, 32, 32, "tenon", 16))
    fails("counts of shape", block_mask=listing([[[1]]], [[[[0], [1]]]]))
    fails("the same batch, heads and length", query, key, value[:, :, :30])
    fails("must be floating-point", query.long(), key.long(), value.long())
    fails("draw random numbers", score_mod=lambda s, b, h, q, k: s + torch.rand_like(s))
    fails("one tensor with no dimensions", score_mod=lambda s, b, h, q, k: s + short)
    fails("out of (bounds|range)", score_mod=lambda s, b, h, q, k: s + short[k])
    fails("score_mod or mask_mod is out of range", score_mod=lambda s, b, h, q, k: s + short[q - k])
    block_mask = listing([[[1, 1]]], [[[[0], [1]]]])
    block_mask.mask_mod = lambda b, h, q, k: short[q + k] > 0
    fails("score_mod or mask_mod is out of range", block_mask=block_mask)


@use(default=(), hows=["compiled"])
def on_two_threads(compile):
    torch.set_num_threads(2)
    try:
        compare(CASES["long_documents"], compile(flex.flex_attention))
        ours, _ = inputs(queries=300, learned=False)
        short = torch.ones(5, device="tenon")
        with pytest.raises(IndexError, match="out of range"):
            compile(flex.flex_attention)(*ours, lambda s, b, h, q, k: s + short[q - k]).cpu()
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("driver", "how", "name"),
    runs(
        *((how, name) for name, (_, _, hows) in USES.items() for how in hows),
        default=lambda driver, how, name: how == "eager" and driver in USES[name][1],
    ),
)
def test_use(driver, how, name):
    on(driver, run_use, name, how)


@pytest.mark.sweep
def test_the_documented_example_runs():
    run_python(blocks("flex-attention.md", "python")[0], timeout=800)


def trains_and_counts(rank, world, factor, in_constant):
    """The two variants differ only inside `score_mod`: in a number, or in a constant tensor."""

    def score_mod(s, b, h, q, k):
        if in_constant:
            return s * torch.tensor([1.0, factor], device=s.device)[k % 2]
        return s * factor

    compare(
        dataclasses.replace(CASES["causal"], score=score_mod), torch.compile(flex.flex_attention)
    )
    return counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.sweep
@pytest.mark.parametrize("in_constant", [False, True])
@pytest.mark.parametrize("driver", ["host", pytest.param("opencl", marks=needs_pocl)])
def test_another_process_reuses_only_what_fits(driver, in_constant, tmp_path):
    def in_new_process(factor, **settings):
        with ranks.Ranks(
            1, driver, backend=None, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), **settings
        ) as process:
            return process.run(trains_and_counts, factor, in_constant, timeout=800)[0]

    assert in_new_process(2.0)[1] > 0
    hits, misses = in_new_process(2.0)
    assert (hits > 0, misses) == (True, 0)
    assert in_new_process(3.0)[1] > 0
