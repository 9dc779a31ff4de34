"""Compiled models under FSDP2 and DDP, against one eager CPU process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import _functional_collectives
from torch.distributed.fsdp import fully_shard

from tests import ranks
from tests.portable.opencl import needs_pocl
from tests.support import assert_matches, once, put, ramp

pytestmark = [once, pytest.mark.timeout(900)]

DRIVERS = [
    "host",
    "sim3",
    pytest.param("opencl", marks=[needs_pocl, pytest.mark.sweep]),
    pytest.param("unified", marks=pytest.mark.sweep),
]


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def train(rank, world, wrapper):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    reference = nn.Sequential(Layer(8, 8), Layer(8, 8))
    model = copy.deepcopy(reference).to("tenon")
    if wrapper == "fsdp":
        for block in model:
            block.compile(dynamic=True)
            fully_shard(block)
        fully_shard(model)
    else:
        model = torch.compile(nn.parallel.DistributedDataParallel(model), dynamic=True)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (reference, model)]
    for rows in (3, 5, 4):
        batch = torch.randn(world, rows, 8)
        reference(batch).square().mean().backward()
        model(put(batch[rank]).requires_grad_()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(ours.full_tensor() if wrapper == "fsdp" else ours, theirs)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
@pytest.mark.parametrize("driver", DRIVERS)
def test_training_with_dynamic_shapes(driver, wrapper):
    assert ranks.run(train, wrapper, driver=driver, timeout=800) == [1, 1]


def collective_in_a_graph(rank, world):
    @torch.compile(fullgraph=True)
    def function(x):
        return _functional_collectives.all_reduce(x * 2, "sum", torch.distributed.group.WORLD) + 1

    assert_matches(function(put(ramp(4) * (rank + 1))), ramp(4) * 6 + 1)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_collective_inside_the_graph(driver):
    ranks.run(collective_in_a_graph, driver=driver, timeout=800)
