"""Each kind of parallel training gives the weights of one CPU process on the full batch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests import ranks
from tests.distributed.training import (
    STEPS,
    assert_like_one_process,
    batch,
    build,
    loss_of,
    sgd,
    train,
    weights,
    whole,
)
from tests.support import once

pytestmark = once
each_driver = pytest.mark.parametrize("driver", ["host", "sim1", "sim3"])


def run(body, *args, **options):
    return ranks.run(body, *args, TENON_STAGING="quiet", **options)


def shard(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("tenon", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def ddp(rank, world):
    return weights(train(DistributedDataParallel(build().to("tenon")), rank, world))


def ddp_with_unused_parameters(rank, world):
    model = build()
    model[4].spare = nn.Parameter(torch.ones(3))
    train(DistributedDataParallel(model.to("tenon"), find_unused_parameters=True), rank, world)
    assert model[4].spare.grad is None
    return weights(model)[:-1]


def fsdp1(rank, world):
    model, device = build(), torch.tenon.current_device()
    model[2] = FullyShardedDataParallel(model[2], device_id=device, use_orig_params=True)
    model = FullyShardedDataParallel(model, device_id=device, use_orig_params=True)
    train(model, rank, world)
    with FullyShardedDataParallel.summon_full_params(model):
        return weights(model)


def fsdp2(rank, world):
    return weights(train(shard(build()), rank, world))


def fsdp2_with_cpu_offload(rank, world):
    model = train(shard(build(), offload_policy=CPUOffloadPolicy()), rank, world)
    assert all(parameter.device.type == "cpu" for parameter in model.parameters())
    return weights(model)


def fsdp2_from_the_meta_device(rank, world):
    with torch.device("meta"):
        model = shard(build())
    model.to_empty(device="tenon")
    for layer in (model[0], model[2]):
        layer.reset_parameters()
    first = weights(model)[0]
    assert not torch.equal(*first.chunk(2)), "each shard draws numbers of its own"
    with torch.no_grad():
        for ours, given in zip(model.parameters(), build().parameters(), strict=True):
            ours.copy_(distribute_tensor(given.to("tenon"), ours.device_mesh, ours.placements))
    return weights(train(model, rank, world))


def fsdp2_with_accumulation(rank, world):
    model = shard(build())
    optimizer = sgd(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        for index, rows in enumerate(batch(step).chunk(world)[rank].chunk(3)):
            model.set_requires_gradient_sync(index != 0)
            (loss_of(model(rows.to("tenon"))) / 3).backward()
        optimizer.step()
    return weights(model)


def fsdp2_with_a_divide_factor(rank, world):
    """FSDP then reduces with PREMUL_SUM."""
    model = shard(build())
    for module in (model[0], model[2], model):
        module.set_gradient_divide_factor(4 * world)
    optimizer = torch.optim.SGD(model.parameters(), lr=4 * 0.05, momentum=0.9)
    return weights(train(model, rank, world, optimizer=optimizer))


@pytest.mark.parametrize(
    "setup",
    [
        ddp,
        ddp_with_unused_parameters,
        fsdp1,
        fsdp2,
        fsdp2_with_cpu_offload,
        fsdp2_from_the_meta_device,
        fsdp2_with_accumulation,
        fsdp2_with_a_divide_factor,
    ],
)
@each_driver
def test_two_ranks_match_one_process(driver, setup):
    assert_like_one_process(run(setup, driver=driver))


def ddp_with_a_hook(rank, world, name, bucket_mib):
    model = DistributedDataParallel(build().to("tenon"), bucket_cap_mb=bucket_mib)
    if name == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif name == "bf16":
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    elif name == "bf16 wrapper":
        model.register_comm_hook(
            None, default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook)
        )
    else:
        # At full rank the compression loses nothing.
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=8, start_powerSGD_iter=2, min_compression_rate=0.1
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, rank, world, steps=range(4))
    assert name != "powersgd" or state.p_memory_dict
    return weights(model)


@pytest.mark.parametrize(
    ("hook", "error"), [("fp16", 1e-3), ("bf16", 8e-3), ("bf16 wrapper", 8e-3), ("powersgd", 1e-4)]
)
@each_driver
def test_ddp_comm_hooks(driver, hook, error):
    results = run(ddp_with_a_hook, hook, 1e-4, driver=driver)
    assert_like_one_process(results, steps=range(4), rtol=0, atol=error)


def with_batch_norm():
    model = build()
    model[3] = nn.BatchNorm1d(7)
    return model


def sync_batch_norm(rank, world):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(with_batch_norm()).to("tenon")
    train(DistributedDataParallel(model), rank, world)
    return weights(model), [model[3].running_mean.cpu(), model[3].running_var.cpu()]


@each_driver
def test_sync_batch_norm_uses_the_statistics_of_the_full_batch(driver):
    trained, statistics = zip(*run(sync_batch_norm, driver=driver), strict=True)
    assert_like_one_process(trained, with_batch_norm)
    norm = train(with_batch_norm(), device="cpu")[3]
    torch.testing.assert_close(statistics, [[norm.running_mean, norm.running_var]] * 2)


def pipeline(rank, world, schedule_name):
    part = (build()[:2], build()[2:])[rank].to("tenon")
    device = torch.device("tenon", torch.tenon.current_device())
    stage = pipelining.PipelineStage(part, rank, world, device)
    schedule = getattr(pipelining, schedule_name)(stage, 4, lambda outputs, _: loss_of(outputs))
    optimizer = sgd(part)
    for step in range(STEPS):
        optimizer.zero_grad()
        rows = batch(step).to("tenon")
        schedule.step(target=rows) if rank else schedule.step(rows)
        optimizer.step()
    return weights(part)


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
@each_driver
def test_pipeline_schedules(driver, schedule):
    first, second = run(pipeline, schedule, driver=driver)
    assert_like_one_process([first + second])


def hsdp(rank, world):
    mesh = init_device_mesh("tenon", (2, 2), mesh_dim_names=("replicate", "shard"))
    return weights(train(shard(build(), mesh), rank, world))


def fsdp_with_tensor_parallelism(rank, world):
    mesh = init_device_mesh("tenon", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = shard(parallelize_module(build().to("tenon"), mesh["tensor"], plan), mesh["data"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, foreach=False)
    return weights(train(model, mesh["data"].get_local_rank(), 2, optimizer=optimizer))


@pytest.mark.parametrize("setup", [hsdp, fsdp_with_tensor_parallelism])
@each_driver
def test_four_ranks_match_one_process(driver, setup):
    assert_like_one_process(run(setup, world=4, driver=driver))


def save_while_training(rank, world, folder):
    model = shard(build())
    optimizer = sgd(model)
    train(model, rank, world, optimizer=optimizer, steps=range(2))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    saving = dcp.async_save(state, checkpoint_id=folder)
    train(model, rank, world, optimizer=optimizer, steps=range(2, STEPS))
    saving.result()
    return weights(model)


def resume(rank, world, folder):
    model = shard(build())
    optimizer = sgd(model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return weights(train(model, rank, world, optimizer=optimizer, steps=range(2, STEPS)))


@each_driver
def test_a_checkpoint_of_two_ranks_resumes_on_one_and_on_three(driver, tmp_path):
    assert_like_one_process(run(save_while_training, tmp_path, driver=driver))
    for world in (1, 3):
        assert_like_one_process(run(resume, tmp_path, world=world, driver=driver))


def in_mixed_precision(rank, world, dtype):
    """Gives each gradient's error. The model has the layers whose gradients are long sums."""
    model = nn.Sequential(nn.Embedding(5, 8), nn.LayerNorm(8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    exact, tokens = copy.deepcopy(model).double(), torch.randint(5, (world, 16_384))
    for part in tokens:
        (nn.functional.cross_entropy(exact(part), part % 3) / world).backward()
    shard(model, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    mine = tokens[rank].to("tenon")
    (nn.functional.cross_entropy(model(mine), mine % 3) * 1024).backward()
    pairs = [(model[i].weight.grad, exact[i].weight.grad) for i in (0, 2, 3)]
    return [float((whole(got) / 1024 - want).norm() / want.norm()) for got, want in pairs]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_driver
def test_fsdp_in_mixed_precision_has_float64s_gradients(driver, dtype):
    for errors in run(in_mixed_precision, dtype, driver=driver):
        assert max(errors) < 3 * torch.finfo(dtype).eps, errors


def save_behind_queued_work(rank, world, folder):
    weight = torch.zeros(4, device="tenon")
    stager = DefaultStager(StagingOptions(use_pinned_memory=False, use_shared_memory=False))
    with torch.tenon.stream(torch.tenon.Stream(priority=-3)):
        weight.fill_(1)
        saving = dcp.async_save({"weight": weight}, checkpoint_id=folder, async_stager=stager)
        saving.upload_completion.result()
    dcp.load(saved := {"weight": torch.empty(4)}, checkpoint_id=folder)
    return saved["weight"].tolist()


def test_a_background_checkpoint_holds_the_latest_values(tmp_path):
    slow = {"driver": "sim3", "world": 1, "TENON_SIM_SLOW_PRIORITY_MS": "1000"}
    assert run(save_behind_queued_work, tmp_path, **slow) == [[1] * 4]
