"""ShardedGradScaler on two ranks, against closed forms and one CPU process."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from tests import ranks
from tests.support import once, put, ramp
from torch_tenon import patches
from torch_tenon.distributed import recent_collectives

pytestmark = [once, pytest.mark.parametrize("driver", ["host", "sim3"])]


def step_once(scaler, shard, optimizer, overflow):
    """A good step subtracts 1, 2, 3 times the learning rate."""
    slope = ramp(3).index_fill(0, torch.tensor([1]), torch.nan) if overflow else ramp(3)
    optimizer.zero_grad()
    scaler.scale(shard.to("tenon").dot(put(slope))).backward()
    scaler.step(optimizer)


def overflow_on_the_last_rank(rank, world, home, fused, patched=True):
    shard = nn.Parameter(torch.zeros(3, device=home))
    optimizer = torch.optim.SGD([shard], lr=2.0, fused=fused)
    history = []
    with contextlib.nullcontext() if patched else patches.disabled("sharded_grad_scaler"):
        scaler = ShardedGradScaler("tenon", init_scale=16.0)
        for overflow in (rank == world - 1, False, True):
            step_once(scaler, shard, optimizer, overflow)
            scaler.update()
            history.append((scaler.get_scale(), shard.tolist()))
    return history


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("home", ["tenon", "cpu"])
def test_an_overflow_on_any_rank_skips_the_step_on_all(driver, home, fused):
    want = [(8, [0, 0, 0]), (8, [-2, -4, -6]), (4, [-2, -4, -6])]
    assert ranks.run(overflow_on_the_last_rank, home, fused, driver=driver) == [want] * 2


def test_stock_lets_the_ranks_drift_apart_with_a_fused_optimizer(driver):
    first, last = ranks.run(overflow_on_the_last_rank, "tenon", True, False, driver=driver)
    assert (first[0], last[0]) == ((16, [-2, -4, -6]), (8, [0, 0, 0]))


def two_optimizers(rank, world):
    shards = [nn.Parameter(torch.zeros(3, device="tenon")) for _ in range(2)]
    scaler = ShardedGradScaler(init_scale=16.0)
    optimizers = [torch.optim.SGD([shard], lr=1.0) for shard in shards]
    step_once(scaler, shards[0], optimizers[0], overflow=False)
    step_once(scaler, shards[1], optimizers[1], overflow=rank == 0)
    scaler.update()
    return scaler.get_scale(), [shard.tolist() for shard in shards]


def test_each_optimizer_skips_for_its_own_gradients(driver):
    assert ranks.run(two_optimizers, driver=driver) == [(8, [[-1, -2, -3], [0, 0, 0]])] * 2


def no_gradient_on_rank_zero(rank, world):
    shard = nn.Parameter(torch.zeros(rank, device="tenon"))
    scaler = ShardedGradScaler(init_scale=16.0)
    scaler.scale(put(torch.ones(())))
    shard.grad = torch.full_like(shard, torch.inf) if rank else None
    scaler.step(torch.optim.SGD([shard]))
    scaler.update()
    return scaler.get_scale()


def test_a_rank_with_no_gradient_follows_the_others(driver):
    assert ranks.run(no_gradient_on_rank_zero, driver=driver) == [8, 8]


def in_a_group_of_one(rank, world, sharded):
    alone, groups = dist.new_subgroups(1)
    model = nn.Linear(1, 2, bias=False, device="tenon")
    if sharded:
        fsdp.fully_shard(model, mesh=init_device_mesh("tenon", (world,)))
    scaler = ShardedGradScaler(init_scale=16.0, process_group=alone)
    scaler.scale(model(put(torch.ones(1))).sum()).backward()
    if rank == 1:
        getattr(model.weight.grad, "_local_tensor", model.weight.grad).fill_(torch.inf)
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    dist.destroy_process_group(groups[rank])
    return scaler.get_scale()


@pytest.mark.parametrize(("sharded", "scales"), [(False, [16, 8]), (True, [8, 8])])
def test_the_chosen_group_agrees_and_so_does_a_wider_mesh(driver, sharded, scales):
    assert ranks.run(in_a_group_of_one, sharded, driver=driver) == scales


def cost_of_a_step(rank, world, fused):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).double()).to("tenon")
    for layer in model:
        fsdp.fully_shard(layer, mesh=init_device_mesh("tenon", (world,)))
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), ShardedGradScaler()
    scaler.scale(model[1](model[0](put(ramp(2))).double()).sum()).backward()
    torch.tenon.reset_op_stats()
    dist.barrier()
    scaler.step(optimizer)
    scaler.update()
    names = [call["collective"] for call in reversed(recent_collectives())]
    unscales = [(row.route, row.calls) for row in torch.tenon.op_stats() if "unscale" in row.op]
    return names[: names.index("barrier")], unscales


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_a_step_costs_one_kernel_and_one_all_reduce(driver, fused):
    for collectives, ((route, calls),) in ranks.run(cost_of_a_step, fused, driver=driver):
        assert (collectives, calls) == (["all_reduce"], 1)
        assert route == "driver" or driver == "host"


def shard_with(version, model, offload, world):
    if version == "fsdp1":
        return fsdp.FullyShardedDataParallel(
            model,
            device_id=torch.device("tenon", torch.tenon.current_device()),
            use_orig_params=True,
            cpu_offload=fsdp.CPUOffload(offload),
            mixed_precision=fsdp.MixedPrecision(torch.float16, reduce_dtype=torch.float16),
        )
    for module in (model[0], model[2], model):
        fsdp.fully_shard(
            module,
            mesh=init_device_mesh("tenon", (world,)),
            mp_policy=fsdp.MixedPrecisionPolicy(torch.float16),
            offload_policy=fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy(),
        )
    return model


def whole_weights(model):
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with model.summon_full_params(model):
            return [each.detach().to("cpu", copy=True) for each in model.parameters()]
    return [each.detach().to("tenon").full_tensor().cpu() for each in model.parameters()]


def float16_training(rank, world, version, offload, make_optimizer, kind=ShardedGradScaler):
    # The last layer's one row leaves rank 1 an empty shard.
    reference = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))
    model = shard_with(version, copy.deepcopy(reference), offload, world)
    plain = make_optimizer(reference.parameters(), fused=False)
    optimizer = make_optimizer(model.parameters())
    scaler = kind(init_scale=256.0, growth_interval=2)
    for step, scale in enumerate([128, 128, 256, 128, 128, 256]):
        data, overflow = torch.randn(4 * world, 3), step in (0, 3)
        before = whole_weights(model)
        loss = (model(put(data.chunk(world)[rank])).float() - 1).square().mean()
        scaler.scale(loss).backward()
        if overflow and rank == step % world:
            # After the reduction, so that no other rank's gradient shows it.
            grads = [each.grad for each in model.parameters() if each.grad is not None]
            grads = [getattr(grad, "_local_tensor", grad) for grad in grads]
            max(grads, key=torch.numel).view(-1)[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == scale
        if overflow:
            torch.testing.assert_close(whole_weights(model), before, rtol=0, atol=0)
        else:
            (reference(data) - 1).square().mean().backward()
            plain.step()
            plain.zero_grad()
    want = [each.detach() for each in reference.parameters()]
    torch.testing.assert_close(whole_weights(model), want, rtol=0, atol=1e-3)


OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "fused sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, fused=True),
    "fused adam": functools.partial(torch.optim.Adam, lr=0.02, eps=0.01, fused=True),
    "fused adamw": functools.partial(torch.optim.AdamW, lr=0.02, eps=0.01, fused=True),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize("version", ["fsdp1", "fsdp2"])
def test_float16_training_follows_the_scales_and_weights(driver, version, offload, optimizer):
    ranks.run(float16_training, version, offload, OPTIMIZERS[optimizer], driver=driver)


@pytest.mark.parametrize("optimizer", ["sgd", "fused sgd", "fused adamw"])
@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
def test_the_plain_scaler_serves_fsdp2_too(driver, offload, optimizer):
    arguments = "fsdp2", offload, OPTIMIZERS[optimizer], torch.tenon.amp.GradScaler
    ranks.run(float16_training, *arguments, driver=driver)


def fused_sgd_on_a_partial_gradient(rank, world):
    mesh = init_device_mesh("tenon", (world,))
    weight = nn.Parameter(distribute_tensor(torch.zeros(3), mesh, [Shard(0)]))
    weight.grad = DTensor.from_local(put(ramp(3)), mesh, [Partial()])
    optimizer = torch.optim.SGD([weight], lr=1.0, momentum=0.5, fused=True)
    with patches.disabled("fused_sgd"), pytest.raises(NotImplementedError, match="sharding"):
        optimizer.step()
    optimizer.step()
    optimizer.step()
    return weight.full_tensor().tolist(), optimizer.state[weight]["momentum_buffer"].placements


def test_fused_sgd_takes_dtensors_only_with_its_patch(driver):
    want = [-5, -10, -15], (Shard(0),)
    assert ranks.run(fused_sgd_on_a_partial_gradient, driver=driver) == [want] * 2
