"""Subgroups of a group that was made with a device_id, which torch splits from it."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests import ranks
from tests.distributed.training import assert_like_one_process, build, train, weights
from tests.support import once

pytestmark = once


def sum_of_ranks(group, device):
    total = torch.tensor([dist.get_rank()], device=device)
    dist.all_reduce(total, group=group)
    return total.item()


def split(rank, world, store, backend, carrier):
    from torch_tenon.distributed import reinit_process_group, transport

    torch.tenon.set_device(rank)
    device = torch.device("tenon", rank)
    dist.init_process_group(
        backend, f"file://{store}", world_size=world, rank=rank, device_id=device
    )
    dist.new_group([0])  # From here on, the ranks are in different numbers of groups.
    gloo = dist.new_group(backend="gloo")
    assert sum_of_ranks(gloo, "cpu") == 6
    dist.barrier(gloo)
    mesh = dist.init_device_mesh("tenon", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = train(fully_shard(build(), mesh=mesh), rank, world)

    halves = dist.split_group(split_ranks=[[0, 3], [1, 2]], timeout=timedelta(seconds=77))
    assert (halves.rank(), halves.size(), transport(halves)) == (rank // 2, 2, carrier)
    assert halves._get_backend(device).options._timeout == timedelta(seconds=77)
    assert sum_of_ranks(halves, "tenon") == sum_of_ranks(halves, "cpu") == 3
    halves._get_backend(device).abort()
    reinit_process_group(halves)
    assert sum_of_ranks(halves, "tenon") == sum_of_ranks(halves, "cpu") == 3
    alone = dist.split_group(halves, [[0], [1]])
    assert sum_of_ranks(alone, "tenon") == rank
    dist.destroy_process_group(halves)
    assert sum_of_ranks(alone, "tenon") == rank

    some = dist.new_group([0, 1, 2])
    assert rank == 3 or sum_of_ranks(some, "tenon") == 3
    others = dist.split_group(split_ranks=[[1, 2]])
    assert isinstance(others, dist.ProcessGroup) == (rank in (1, 2))
    assert rank in (0, 3) or sum_of_ranks(others, "tenon") == 3
    assert sum_of_ranks(None, "tenon") == 6
    return weights(model)


@pytest.mark.parametrize(
    ("driver", "backend", "carrier"),
    [
        ("host", "tenon", "driver"),
        ("host", "cpu:gloo,tenon:tenon", "driver"),
        ("sim1", None, "gloo"),
        ("sim3", "tenon", "driver"),
        ("sim3-1.1", "tenon", "driver"),
        pytest.param("sim3-1.1", "cpu:gloo,tenon:tenon", "driver", marks=pytest.mark.sweep),
    ],
)
def test_hybrid_sharding_and_other_splits(driver, backend, carrier, tmp_path):
    with ranks.Ranks(4, driver, backend=None, TENON_STAGING="quiet") as job:
        assert_like_one_process(job.run(split, tmp_path / "store", backend, carrier))


def splits_of_the_driver(rank, world, store):
    from torch_tenon.distributed import recent_collectives, transport

    def splits():
        return sum(call["collective"] == "split_group" for call in recent_collectives())

    torch.tenon.set_device(rank)
    device = torch.device("tenon", rank)
    dist.init_process_group(
        "tenon", f"file://{store}", world_size=world, rank=rank, device_id=device
    )
    # new_group has no place in the order of the default group's collectives.
    total = torch.tensor(rank, device=device)
    early = dist.all_reduce(total, async_op=True) if rank == 0 else None
    everyone = dist.new_group()
    (early or dist.all_reduce(total, async_op=True)).wait()
    assert (splits(), total.item(), sum_of_ranks(everyone, "tenon")) == (0, 3, 3)

    for trouble in ("none", "moved", "aborted"):
        torch.tenon.set_device(3 if trouble == "moved" and rank == 2 else rank)
        if trouble == "aborted":
            dist.barrier(everyone)
            dist.group.WORLD._get_backend(device).abort()
        ends = dist.split_group(split_ranks=[[0, 2]])
        assert rank == 1 or (sum_of_ranks(ends, "tenon"), transport(ends)) == (2, "driver")
        if rank != 1:
            dist.barrier(ends)
            dist.destroy_process_group(ends)
    assert (splits(), sum_of_ranks(everyone, "tenon")) == (2, 3)


def test_the_driver_splits_where_every_rank_takes_part(tmp_path):
    settings = {"TENON_STAGING": "quiet", "TENON_DEVICE_COUNT": "4"}
    with ranks.Ranks(3, "sim3-1.1", backend=None, **settings) as job:
        job.run(splits_of_the_driver, tmp_path / "store")
