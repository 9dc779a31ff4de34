"""FSDP2 on a driver with the batch extension: stock's bits, without its flat buffers."""

import contextlib
import copy
import gc
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import Shard
from torch.distributed.tensor.debug import CommDebugMode

from tests import ranks
from tests.distributed.training import weights, whole
from tests.support import once
from torch_tenon import patches
from torch_tenon.distributed import recent_collectives

pytestmark = once

SETTINGS = {
    "host": {"driver": "host"},
    "slots": {"driver": "host", "TENON_HOST_SINGLE_COPY": "0"},
    "sim": {"driver": "sim3-1.1"},
}
each_driver = pytest.mark.parametrize("driver", ["host", "sim"])
SLOW = {"TENON_SIM_SLOW_PRIORITY_MS": "500"}
BOTH = {"all_gather", "reduce_scatter"}


def run(body, *args, driver, **options):
    return ranks.run(body, *args, **SETTINGS[driver], TENON_STAGING="quiet", **options)


def build(width=6):
    """Rows that shard unevenly, one row alone, and layers that are alike."""
    torch.manual_seed(0)
    hidden = 2 * width + 1
    blocks = [
        nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))
        for _ in range(3)
    ]
    return nn.Sequential(*blocks, nn.Linear(width, 1))


def shard(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("tenon", (dist.get_world_size(),))
    for module in (*model[:3], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def rows(rank, step=0, width=6):
    return torch.randn(8, width, generator=torch.Generator().manual_seed(100 * step + rank))


def backward(model, inputs):
    model(inputs.to("tenon")).float().square().mean().backward()


def sharded_with(**options):
    return lambda: shard(build(), **options)


def in_precision(*dtypes):
    return sharded_with(mp_policy=MixedPrecisionPolicy(*dtypes))


def with_each(change):
    def make():
        model = shard(build())
        for module in (*model[:3], model):
            change(module)
        return model

    return make


def prefetching():
    model = shard(build())
    model[0].set_modules_to_forward_prefetch([model[1], model[2]])
    # By then this one has run, so FSDP drops the result or uses it in the backward pass.
    model[2].set_modules_to_forward_prefetch([model[0]])
    model[2].set_modules_to_backward_prefetch([model[1], model[0]])
    return model


def recomputing():
    model = build()
    for index in range(3):
        model[index] = checkpoint_wrapper(model[index])
    return shard(model)


def partly_frozen():
    model = build()
    model[1].requires_grad_(False)
    model[2][0].weight.requires_grad_(False)
    return shard(model)


def with_a_frozen_integer():
    model = build()
    model[1].table = nn.Parameter(torch.arange(5), requires_grad=False)
    return shard(model)


def with_an_empty_parameter():
    model = build()
    model[1].nothing = nn.Parameter(torch.empty(0, 3), requires_grad=False)
    return shard(model)


def with_strided_gradients():
    model = shard(build())
    transposed = lambda gradient: gradient.t().contiguous().t()  # noqa: E731

    def hook(layer, _):
        layer.weight.register_post_accumulate_grad_hook(
            lambda weight: setattr(weight, "grad", transposed(weight.grad))
        )

    model[1][0].register_forward_pre_hook(hook)
    return model


def by_columns():
    return shard(build(), shard_placement_fn=lambda p: Shard(1) if p.shape == (13, 6) else None)


class OwnAllGather(_fsdp_collectives.DefaultAllGather):
    pass


class OwnReduceScatter(_fsdp_collectives.DefaultReduceScatter):
    pass


def use_own_collectives(module):
    module.set_custom_all_gather(OwnAllGather())
    module.set_custom_reduce_scatter(OwnReduceScatter())


def hybrid():
    return shard(build(), init_device_mesh("tenon", (2, 2), mesh_dim_names=("replicate", "shard")))


# Each with the collectives that run as batches in it.
SETUPS = {
    "plain": (sharded_with(), BOTH),
    "kept after forward": (sharded_with(reshard_after_forward=False), BOTH),
    "bfloat16": (in_precision(torch.bfloat16), BOTH),
    "bfloat16 reduced in float32": (in_precision(torch.bfloat16, torch.float32), BOTH),
    "float32 reduced in bfloat16": (in_precision(None, torch.bfloat16), BOTH),
    "float16": (in_precision(torch.float16, torch.float16), {"all_gather"}),
    "divide factor": (with_each(lambda m: m.set_gradient_divide_factor(3)), BOTH),
    "forced sum": (with_each(lambda m: m.set_force_sum_reduction_for_comms(True)), BOTH),
    "asynchronous": (with_each(lambda m: m._set_unshard_async_op(True)), BOTH),
    "prefetching": (prefetching, BOTH),
    "recomputing": (recomputing, BOTH),
    "partly frozen": (partly_frozen, BOTH),
    "frozen integer": (with_a_frozen_integer, BOTH),
    "empty parameter": (with_an_empty_parameter, BOTH),
    "strided gradients": (with_strided_gradients, BOTH),
    "by columns": (by_columns, {"reduce_scatter"}),
    "offloaded": (sharded_with(offload_policy=CPUOffloadPolicy()), {"reduce_scatter"}),
    "own collectives": (with_each(use_own_collectives), set()),
    "hybrid": (hybrid, BOTH),
    "smaller mesh after forward": (sharded_with(reshard_after_forward=2), BOTH),
}
FOUR_RANKS = ["hybrid", "smaller mesh after forward"]


def train(rank, name):
    """Each step accumulates a pass without a reduction, and two with."""
    model = SETUPS[name][0]()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    for step in range(2):
        optimizer.zero_grad()
        for part in range(3):
            model.set_requires_gradient_sync(part != 0)
            backward(model, rows(rank, 3 * step + part))
        optimizer.step()
    group = model[3].weight.device_mesh.get_group(-1)
    calls = [call for call in recent_collectives(group)[-8:] if "as a batch" in call["detail"]]
    return weights(model), {call["collective"] for call in calls}


def beside_stock(rank, world, name):
    ours, used = train(rank, name)
    with patches.disabled("fsdp_copies"):
        stock, unused = train(rank, name)
    assert (used, unused) == (SETUPS[name][1], set())
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert not torch.equal(ours[0], weights(build())[0])


@pytest.mark.parametrize("name", [name for name in SETUPS if name not in FOUR_RANKS])
@each_driver
def test_two_ranks_get_the_bits_of_stock(driver, name):
    if name == "frozen integer" and torch.__version__ < "2.13":
        pytest.skip("this torch's FSDP2 takes only floating parameters")
    run(beside_stock, name, driver=driver)


@pytest.mark.parametrize("name", FOUR_RANKS)
@each_driver
def test_four_ranks_get_the_bits_of_stock(driver, name):
    run(beside_stock, name, driver=driver, world=4)


def gradient_errors(rank, world, width, dtype, threads):
    model = build(width)
    exact = copy.deepcopy(model).double()
    for other in range(world):
        (exact(rows(other, width=width).double()).square().mean() / world).backward()
    shard(model, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    backward(model, rows(rank, width=width))
    torch.set_num_threads(before)
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    return max(float((whole(a.grad) - b.grad).norm() / b.grad.norm()) for a, b in pairs)


@pytest.mark.parametrize(
    ("dtype", "error", "threads"), [(torch.float32, 1e-5, 2), (torch.bfloat16, 4e-2, 1)], ids=str
)
@pytest.mark.parametrize(("driver", "world"), [("host", 2), ("host", 3), ("slots", 3), ("sim", 2)])
def test_layers_of_megabytes_have_float64s_gradients(driver, world, dtype, error, threads):
    assert max(run(gradient_errors, 601, dtype, threads, driver=driver, world=world)) < error


def accumulate_unevenly(rank, world):
    """Rank 0 brings gradients that FSDP has accumulated in float32, and rank 1 bfloat16's."""
    model = in_precision(torch.bfloat16, torch.float32)()
    model.set_reshard_after_forward(False)
    model.set_reshard_after_backward(False)
    for module in (*model[:3], model):
        module.unshard()
    if rank == 0:
        model.set_requires_gradient_sync(False)
        backward(model, rows(7))
    model.set_requires_gradient_sync(True)
    model.set_reshard_after_backward(True)
    backward(model, rows(rank))
    return [whole(parameter.grad) for parameter in model.parameters()]


def unevenly_beside_stock(rank, world):
    ours = accumulate_unevenly(rank, world)
    with patches.disabled("fsdp_copies"):
        torch.testing.assert_close(ours, accumulate_unevenly(rank, world), rtol=0, atol=0)


@each_driver
def test_ranks_may_accumulate_different_numbers_of_passes(driver):
    run(unevenly_beside_stock, driver=driver)


def write_during_an_unshard(rank, world):
    model = shard(build())
    time.sleep(0.05 * rank)
    handle = model[1].unshard(async_op=True)
    with torch.no_grad():
        model[1][0].weight.zero_()
    model[1].reshard()
    handle.wait()
    return model[1][0].weight.detach().cpu()


@each_driver
def test_an_unshard_gathers_the_values_at_its_call(driver):
    for weight in run(write_during_an_unshard, driver=driver):
        assert torch.equal(weight, build()[1][0].weight)


def drop_a_prefetch(rank, world):
    """The all-gather is slow, so it writes its buffers after they were freed."""
    model = shard(build())
    backward(model, rows(rank))
    model._get_fsdp_state()._comm_ctx.all_gather_stream = torch.tenon.Stream(priority=-3)
    group = model[0]._get_fsdp_state()._fsdp_param_group
    group._prefetch_unshard(group, "forward")
    addresses = {each.data_ptr() for each in group._all_gather_result.all_gather_output.tensors}
    group._all_gather_result = None
    others = [torch.full((16,), 7.0, device="tenon") for _ in range(200)]
    assert addresses & {each.data_ptr() for each in others}
    torch.tenon.synchronize()
    return torch.cat(others).unique().tolist()


def test_a_dropped_prefetch_writes_no_other_tensor():
    assert run(drop_a_prefetch, driver="sim", **SLOW) == [[7], [7]]


def overlap(rank, world):
    """Whether each all-gather ends while the layer before it is still waiting to compute."""
    model, seen = shard(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 16), nn.Linear(16, 4))), []
    inputs, slow = rows(rank).to("tenon"), torch.tenon.Stream(priority=-3)

    def stall(*_):
        with torch.tenon.stream(slow):
            torch.zeros(1, device="tenon")
        torch.tenon.current_stream().wait_stream(slow)

    def look(*_):
        model._get_fsdp_state()._comm_ctx.all_gather_stream.synchronize()
        seen.append(not slow.query())
        torch.tenon.synchronize()

    with torch.no_grad():
        model(inputs)
        for before, layer in itertools.pairwise(model):
            before.register_forward_hook(stall)
            layer.register_forward_pre_hook(look)
        model(inputs)
    return seen


def test_a_forward_all_gather_overlaps_the_layer_before_it():
    assert run(overlap, driver="sim", **SLOW) == [[True, True]] * 2


class Overwrites(torch.autograd.Function):
    """As fused kernels do, its backward pass reuses the memory of the incoming gradient."""

    forward = staticmethod(lambda _, x: x * 100)
    backward = staticmethod(lambda _, gradient: gradient.mul_(100))


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(8, 6))

    def forward(self, x):
        return x + self.offset.unsqueeze(0)


def share_a_gradient(rank, world):
    """The offset's gradient is a view of the one that the layer before it overwrites."""
    model = nn.Sequential(nn.Linear(6, 6), Offset(), nn.Identity())
    model[0].register_forward_hook(lambda _layer, _inputs, output: Overwrites.apply(output))
    shard(model, reshard_after_forward=False)
    output = model(rows(rank).to("tenon")[None])
    model._get_fsdp_state()._comm_ctx.reduce_scatter_stream = torch.tenon.Stream(priority=-3)
    (output * torch.ones_like(output)).sum().backward()
    return whole(model[1].offset.grad).unique().tolist()


def test_a_gradient_is_reduced_as_it_was_when_fsdp_took_it():
    assert run(share_a_gradient, driver="sim", TENON_SIM_SLOW_PRIORITY_MS="50") == [[1], [1]]


def copies_of_a_step(rank, world):
    model, inputs = shard(build()), rows(rank).to("tenon")
    # A group's first collective on a tensor clones a few bytes, to choose its communicator.
    dist.all_reduce(torch.zeros(1, device="tenon"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(inputs).sum().backward()
    names = {event.name for event in profile.events()}
    assert "c10d::reduce_scatter_tensor_coalesced_" in names
    return names & {
        "aten::clone",
        "fsdp::all_gather_copy_in",
        "fsdp::split_with_sizes_copy",
        "fsdp::chunk_cat",
    }


def test_a_step_copies_no_parameter_and_no_gradient():
    assert run(copies_of_a_step, driver="host") == [set(), set()]


def change_the_dtype(rank, world):
    model = shard(build())
    backward(model, rows(rank))
    model.zero_grad()
    model.to(torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"gathered bfloat16 .* that was float32"):
        backward(model, rows(rank).bfloat16())


def test_a_parameter_that_changes_its_dtype_is_refused_as_by_stock():
    run(change_the_dtype, driver="host")


def peak_bytes(rank, world, patched):
    with contextlib.nullcontext() if patched else patches.disabled("fsdp_copies"):
        model = shard(build(256))
        backward(model, rows(rank, width=256))
        model.zero_grad()
        gc.collect()
        before = torch.tenon.memory_allocated()
        torch.tenon.reset_peak_memory_stats()
        backward(model, rows(rank, width=256))
        peak = torch.tenon.max_memory_allocated() - before
        model.zero_grad()
        assert torch.tenon.memory_allocated() == before
        return peak


def test_a_step_needs_less_memory_and_keeps_none():
    assert run(peak_bytes, True, driver="host") < run(peak_bytes, False, driver="host")


def watched_on_one_rank(rank, world):
    model = shard(build())
    with CommDebugMode() if rank == 0 else contextlib.nullcontext() as mode:
        backward(model, rows(rank))
    return mode and mode.get_total_counts()


@each_driver
def test_torchs_tools_count_the_collectives(driver):
    gathers, reductions = 4 + 3, 4
    assert run(watched_on_one_rank, driver=driver) == [gathers + reductions, None]


def patched_on_one_rank(rank, world):
    model = shard(build())
    with (
        patches.disabled("fsdp_copies") if rank else contextlib.nullcontext(),
        pytest.raises(RuntimeError, match=r"rank 0 called all_gather .* as a batch, but rank 1"),
    ):
        backward(model, rows(rank))


def test_ranks_that_differ_in_the_patch_are_named():
    with ranks.Ranks(2, "host") as pair:
        pair.run(patched_on_one_rank)


def without_the_extension(rank, world):
    return train(rank, "plain")[1]


def test_a_driver_without_the_extension_gets_stocks_collectives():
    assert ranks.run(without_the_extension, driver="sim3", TENON_STAGING="quiet") == [set()] * 2
