"""torch.compile against eager CPU. Each driver has one process, which the tests share."""

import copy
import functools
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import DeviceType
from torch.utils.checkpoint import checkpoint

from tests import ranks
from tests.docs import blocks
from tests.ops.attention import attention_inputs
from tests.portable.opencl import needs_pocl
from tests.support import assert_matches, once, put, ramp, run_python

pytestmark = [once, pytest.mark.timeout(900)]

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
EVERY_DRIVER = pytest.mark.parametrize(
    "driver",
    [
        "host",
        "sim3",
        pytest.param("opencl", marks=needs_pocl),
        pytest.param("unified", marks=pytest.mark.sweep),
        pytest.param("sim1", marks=pytest.mark.sweep),
    ],
)


@pytest.fixture(scope="module")
def on():
    processes = {}

    def run(driver, body, *args):
        process = processes.pop(driver, None) or ranks.Ranks(
            1, driver, backend=None, TENON_SIM_SLOW_PRIORITY_MS="100"
        )
        try:
            (result,) = process.run(afresh, body, args, timeout=800)
        except BaseException:
            process.close()
            raise
        processes[driver] = process
        return result

    yield run
    for process in processes.values():
        process.close()


def afresh(rank, world, body, args):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    return body(*args)


def routes():
    return {
        (row.op.split(".")[0].removeprefix("aten::"), row.route) for row in torch.tenon.op_stats()
    }


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(width), nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + F.silu(mixed.transpose(1, 2).flatten(2))


def compare_training(reference, model, *inputs, **tolerance):
    for each in (reference, model):
        each.zero_grad()
    want = reference(*inputs)
    torch.tenon.reset_op_stats()
    got = model(*map(put, inputs))
    weights = torch.randn_like(want)
    want.backward(weights)
    got.backward(put(weights))
    assert_matches(got, want, **tolerance or CLOSE)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(ours.grad, theirs.grad, **tolerance or CLOSE)


def dynamic_shapes():
    reference = Block()
    model = torch.compile(copy.deepcopy(reference).to("tenon"), dynamic=True, fullgraph=True)
    for batch, length in ((3, 5), (4, 9), (2, 7)):
        compare_training(reference, model, torch.randn(batch, length, 16))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    return routes()


@EVERY_DRIVER
def test_one_graph_trains_at_every_shape(on, driver):
    used = on(driver, dynamic_shapes)
    assert ("mm", "staged" if driver == "sim1" else "driver") in used
    fused = not any(op in ("silu", "sigmoid") for op, _ in used)
    assert fused == (driver in ("host", "opencl", "unified"))


def each_kind_of_attention():
    def attention(query, key, value, **options):
        return F.scaled_dot_product_attention(query + 1, key, value, **options).flatten(1)

    for kind in ("causal with more keys", "grouped", "grouped with a mask"):
        inputs, options = attention_inputs(kind)
        ours = [put(x).requires_grad_() for x in inputs]
        given = {name: put(x) if torch.is_tensor(x) else x for name, x in options.items()}
        compiled = torch.compile(attention, fullgraph=True, dynamic=False)
        got = compiled(*ours, **given)
        want = attention(*[x.requires_grad_() for x in inputs], **options)
        assert_matches(got, want, **CLOSE)
        got.square().sum().backward()
        want.square().sum().backward()
        for x, reference in zip(ours, inputs, strict=True):
            assert_matches(x.grad, reference.grad, **CLOSE)
    with torch.inference_mode():
        assert_matches(compiled(*ours, **given), want, **CLOSE)


@EVERY_DRIVER
def test_attention_has_the_shapes_and_layouts_that_were_traced(on, driver):
    on(driver, each_kind_of_attention)


def where_inductor_expects_a_gpu():
    def mixture(x, index, number):
        searched = x.permute(2, 0, 1)
        return (
            searched.argmax(),
            searched.argmin(keepdim=True),
            F.max_pool3d(searched[None], 3, 1, return_indices=True)[1],
            F.adaptive_max_pool2d(x.repeat(1, 5, 2).mT, (2, 4), return_indices=True)[1],
            torch.cat([x.sin(), F.pad(x, (0, 0, 1, 2), value=7)], 1),
            x.var(1) * number,
            number * x,
            torch.where(number > 1, x, x + 1),
            torch.addcmul(number, x, x),
            torch.div((x.sign() + 2) * 41, 41, rounding_mode="trunc"),
            x.index_add(0, index, x[index] / 3),
            x.cumsum(1).sort(2).values,
            F.embedding_bag(index, x.flatten(1), index.new_tensor([0, 1])),
            (x.cpu() + 1).exp().to(x.device) - 1,
            torch.cond(x.sum() > 0, lambda t: t * 2, lambda t: t - 1, (x,)),
            torch.cond(x.sum() < 99, lambda t: t.index_add(0, index, t), lambda t: t.i0(), (x,)),
        )

    x, index, number = torch.randn(3, 4, 5), torch.tensor([2, 0, 2]), torch.tensor(1.5)
    want = mixture(x, index, number)
    # Not on the current device.
    got = torch.compile(mixture, fullgraph=True)(x.to("tenon:1"), index.to("tenon:1"), number)
    assert {each.device for each in got} == {torch.device("tenon:1")}
    torch.testing.assert_close([each.cpu() for each in got], list(want), **CLOSE)


@EVERY_DRIVER
def test_operators_that_inductor_treats_by_device(on, driver):
    on(driver, where_inductor_expects_a_gpu)


def pools_and_maxima():
    def function(x, y):
        pools = F.avg_pool2d(x, 2).sum() + F.avg_pool2d(x, 7, 3, ceil_mode=True).square().sum()
        # The products fall between 16-bit values.
        return pools + torch.maximum(y * 1.1, (y * 1.1).amax(1, keepdim=True)).sum()

    exact = [torch.randn(2, 3, 9, 9).double(), ramp(2, 20).double()]
    ours = [put(exact[0].float()).requires_grad_(), put(exact[1].bfloat16()).requires_grad_()]
    torch.compile(function, fullgraph=True)(*ours).backward()
    function(*(each.requires_grad_() for each in exact)).backward()
    for got, want in zip(ours, exact, strict=True):
        assert_matches(got.grad, want.grad.to(got.dtype))


@pytest.mark.parametrize("driver", ["host", pytest.param("opencl", marks=needs_pocl)])
def test_gradients_that_stock_inductor_gets_wrong(on, driver):
    on(driver, pools_and_maxima)


def generated_code():
    from torch._inductor.utils import run_and_get_code

    x = ramp(4, 64) / 256
    got, (code,) = run_and_get_code(torch.compile(lambda t: t.exp() + 1), put(x))
    assert_matches(got, x.exp() + 1, **CLOSE)
    return code


def test_generated_code_uses_vector_instructions(on):
    assert "at::vec::Vectorized" in on("host", generated_code)


def convolutions():
    reference = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2))
    reference.to(memory_format=torch.channels_last)
    model = torch.compile(copy.deepcopy(reference).to("tenon"), fullgraph=True)
    compare_training(reference, model, torch.randn(2, 3, 5, 5))


@EVERY_DRIVER
def test_channels_last_convolution(on, driver):
    on(driver, convolutions)


def autocast():
    def function(x, weight):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (x @ weight).tanh() if torch.tenon.is_available() else None

    x, weight = torch.randn(4, 8), torch.randn(8, 8)
    compiled = torch.compile(function, fullgraph=True, mode="max-autotune")
    assert_matches(compiled(put(x), put(weight)), function(x, weight), rtol=0.02, atol=0.02)


@EVERY_DRIVER
def test_autocast_and_options_for_gpus(on, driver):
    on(driver, autocast)


def checkpointed_dropout():
    @torch.compile(fullgraph=True)
    def function(x):
        return checkpoint(lambda t: F.dropout(t, 0.25).square(), x, use_reentrant=False)

    x = torch.ones(4000, device="tenon", requires_grad=True)
    host_state = torch.get_rng_state()
    torch.tenon.manual_seed(3)
    first, second = function(x), function(x)
    state = torch.tenon.get_rng_state()
    first.sum().backward()
    assert_matches(x.grad, 2 * first.detach().cpu())
    assert abs((first == 0).float().mean().item() - 0.25) < 0.05
    assert not torch.equal(first, second)
    assert torch.equal(state, torch.tenon.get_rng_state())
    assert torch.equal(host_state, torch.get_rng_state())
    torch.tenon.manual_seed(3)
    assert torch.equal(function(x), first)


@EVERY_DRIVER
def test_dropout_follows_the_devices_generator_and_is_replayed_for_backward(on, driver):
    on(driver, checkpointed_dropout)


def on_a_slow_stream():
    def function(x, weight, number=torch.tensor(1.0)):  # noqa: B008
        return ((number + x) @ weight).relu() * 2

    compiled = torch.compile(function, fullgraph=True)
    x, weight, real = torch.zeros(4, 4, device="tenon"), put(ramp(4, 4)), put(-ramp(4, 4) + 9)
    compiled(x, weight)
    torch.tenon.synchronize()
    with torch.tenon.stream(torch.tenon.Stream(priority=-3)):
        assert_matches(compiled(x.copy_(real), weight), function(-ramp(4, 4) + 9, ramp(4, 4)))


def test_generated_code_waits_for_the_current_stream(on):
    on("unified", on_a_slow_stream)


def switching_streams(context):
    slow, enter = torch.tenon.Stream(priority=-3), getattr(torch.tenon, context)

    @torch.compile(fullgraph=context == "stream")
    def function(x):
        with enter(slow):
            return x * 2

    x, real = torch.zeros(4, device="tenon"), put(ramp(4))
    function(x)
    torch.tenon.synchronize()
    with slow:
        x.copy_(real)
    result = function(x)
    assert torch.tenon.current_stream() == torch.tenon.default_stream()
    slow.synchronize()
    assert_matches(result, 2 * ramp(4))


@pytest.mark.parametrize("context", ["stream", "StreamContext"])
def test_a_compiled_function_may_switch_streams(on, context):
    on("unified", switching_streams, context)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def subgraphs_on_a_stream():
    side = torch.tenon.Stream()

    @torch.compile(fullgraph=True)
    def around(x):
        with torch.tenon.stream(side):
            return Doubled.apply(checkpoint(lambda t: F.dropout(t) * t, x, use_reentrant=False))

    x = torch.ones(200, device="tenon", requires_grad=True)
    torch.tenon.synchronize()
    result = around(x)
    torch.tenon.synchronize()
    result.sum().backward()
    assert set(result.tolist()) == {0, 4}
    assert_matches(x.grad, 2 * result.cpu())

    def inside(t):
        with torch.tenon.stream(side):
            return t.sin()

    with pytest.raises(Exception, match="cannot switch tenon streams inside a checkpoint"):
        torch.compile(lambda t: checkpoint(inside, t, use_reentrant=False), fullgraph=True)(x)


def test_checkpoints_and_custom_functions_run_on_a_switched_stream(on):
    on("unified", subgraphs_on_a_stream)


def warnings_from_two_graphs(options):
    from torch_tenon._compile import _routes

    _routes._say_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (lambda x: x.sin() + 1, lambda x: x.cos() * 2):
            compiled = torch.compile(function, options=options, fullgraph=True)
            assert_matches(compiled(put(ramp(3))), function(ramp(3)))
    return [str(each.message) for each in caught if "operator by operator" in str(each.message)]


@pytest.mark.parametrize(
    ("driver", "options", "reason"),
    [
        ("sim3", {}, "has no compiler, and generated C++ cannot address its memory"),
        ("host", {"cpp.cxx": ("/nonexistent/g++",)}, "no C++ compiler"),
    ],
)
def test_with_no_fusion_it_says_so_once(on, driver, options, reason):
    (message,) = on(driver, warnings_from_two_graphs, options)
    assert reason in message


def scale(x, factor):
    return x * factor + 1


def cache_hits(factor, threads):
    torch.set_num_threads(threads)
    try:
        compiled = torch.compile(functools.partial(scale, factor=factor), dynamic=False)
        assert_matches(compiled(put(ramp(3))), scale(ramp(3), factor))
    finally:
        torch.set_num_threads(1)
    counters = torch._dynamo.utils.counters
    return (
        counters["inductor"]["fxgraph_cache_hit"] + counters["aot_autograd"]["autograd_cache_hit"]
    )


def test_the_caches_serve_only_the_driver_and_threads_that_the_code_was_made_for(on):
    unseen = random.SystemRandom().randrange(1 << 22)
    assert not on("host", cache_hits, unseen, 1)
    assert on("host", cache_hits, unseen, 1)
    assert not on("host", cache_hits, unseen, 2)
    assert not on("unified", cache_hits, unseen, 1)
    assert not on("sim3", cache_hits, unseen, 1)


@needs_pocl
def test_the_caches_serve_only_the_device_that_kernels_were_written_for(on):
    unseen = random.SystemRandom().randrange(1 << 22)
    assert not on("opencl", cache_hits, unseen, 1)
    hits = [
        ranks.run(afresh, cache_hits, (unseen, 1), world=1, driver="opencl", backend=None, **given)
        for given in ({}, {"TENON_OPENCL_GROUP_SIZE": "64"})
    ]
    assert [bool(count) for (count,) in hits] == [True, False]


def without_float64_or_cpp():
    def function(x, wide, step):
        return (
            (x * (1 - 0.999**step)).exp(),
            torch.cat([wide.flip(0), wide]),
            (wide / 3).float() + x,
        )

    given = torch.randn(8), torch.randn(8, dtype=torch.float64), torch.tensor(2.0).double()
    compiled = torch.compile(function, options={"cpp.cxx": ("/nonexistent/g++",)}, fullgraph=True)
    got = compiled(put(given[0]), put(given[1]), given[2])
    torch.testing.assert_close([each.cpu() for each in got], list(function(*given)))
    return {op for op, _ in routes()}


@needs_pocl
def test_kernels_are_written_without_float64_and_without_a_cpp_compiler():
    settings = {"driver": "opencl", "backend": None, "TENON_OPENCL_FLOAT64": "0"}
    (used,) = ranks.run(afresh, without_float64_or_cpp, (), world=1, **settings)
    assert "div" in used
    assert any(op.startswith("fused") and "flip" in op for op in used)


def refusals():
    from torch_tenon._compile._launch import PortableKernel, launch

    with pytest.raises(RuntimeError, match="fused_add was written for a driver that compiles"):
        PortableKernel("fused_add", "", [])(0, 1, [put(ramp(3))], [], [])
    with pytest.raises(RuntimeError, match="cpp_fused_0 was compiled for memory that the host can"):
        launch(0, "cpp_fused_0", pytest.fail, put(ramp(3)))
    program = torch.export.export(nn.ReLU(), (put(ramp(3)),))
    with pytest.raises(NotImplementedError, match="AOTInductor cannot compile for the tenon"):
        torch._inductor.aot_compile(program.module(), (put(ramp(3)),))


def test_what_cannot_run_is_refused(on):
    on("sim3", refusals)


def cpu_graph():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile runs")
        torch.testing.assert_close(torch.compile(scale)(ramp(3), 2), scale(ramp(3), 2))
    counters = torch._dynamo.utils.counters["inductor"]
    assert counters["fxgraph_cache_hit"] + counters["fxgraph_cache_miss"] == 1


def test_cpu_graphs_still_go_to_inductor(on):
    on("sim3", cpu_graph)


def profiled():
    compiled, x = torch.compile(scale), put(ramp(3))
    compiled(x, 2)
    with torch.profiler.profile() as profiler:
        compiled(x, 2)
    return [event.name for event in profiler.events() if event.device_type != DeviceType.CPU]


@pytest.mark.parametrize(
    ("driver", "name"),
    [("host", "cpp_fused_add_mul_0"), pytest.param("opencl", "fused_add_mul", marks=needs_pocl)],
)
def test_the_profiler_shows_generated_code(on, driver, name):
    assert f"{name} [generated]" in on(driver, profiled)


def execute(code):
    exec(code, {})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@EVERY_DRIVER
def test_the_example_in_the_docs(on, driver):
    (code,) = blocks("compile.md", "python")
    on(driver, execute, code)


def test_importing_the_plugin_does_not_import_the_compiler():
    run_python("""
        import sys, torch, torch_tenon

        assert not {"torch._dynamo", "torch._inductor"} & sys.modules.keys()
        from torch._dynamo.device_interface import get_interface_for_device

        assert get_interface_for_device("tenon").device_count() == torch.tenon.device_count()
    """)
