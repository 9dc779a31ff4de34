"""Each kind of parallel training gives the weights of one CPU process on the full batch."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests import ranks
from tests.distributed.training import assert_like_one_process, build, train, weights
from tests.support import once

pytestmark = once


def shard(model, mesh, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def ddp(rank, world):
    return weights(train(DistributedDataParallel(build().to("tenon")), rank, world))


def fsdp1(rank, world):
    model = build()
    device = torch.device("tenon", torch.tenon.current_device())
    model[2] = FullyShardedDataParallel(model[2], device_id=device, use_orig_params=True)
    model = FullyShardedDataParallel(model, device_id=device, use_orig_params=True)
    train(model, rank, world)
    with FullyShardedDataParallel.summon_full_params(model):
        return weights(model)


def fsdp2(rank, world):
    return weights(train(shard(build(), init_device_mesh("tenon", (world,))), rank, world))


@pytest.mark.parametrize("setup", [ddp, fsdp1, fsdp2])
@pytest.mark.parametrize("driver", ["host", "sim1", "sim3"])
def test_two_ranks_match_one_process(driver, setup):
    assert_like_one_process(ranks.run(setup, driver=driver))
