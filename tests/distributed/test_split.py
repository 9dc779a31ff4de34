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
    ],
)
def test_hybrid_sharding_and_other_splits(driver, backend, carrier, tmp_path):
    with ranks.Ranks(4, driver, backend=None, TENON_STAGING="quiet") as job:
        assert_like_one_process(job.run(split, tmp_path / "store", backend, carrier))
