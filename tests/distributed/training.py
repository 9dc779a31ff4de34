"""A small model and its training, for comparing a parallel run with one CPU process."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

STEPS = 3


def build():
    """Seven rows shard unevenly, and one row leaves some rank with an empty shard."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 7), nn.LayerNorm(7), nn.Linear(7, 1)
    )


def wrapped(model, kind):
    if kind == "ddp":
        return DistributedDataParallel(model.to("tenon"), bucket_cap_mb=1e-4)
    if kind == "fsdp1":
        options = {"device_id": torch.tenon.current_device(), "use_orig_params": True}
        model[2] = FullyShardedDataParallel(model[2], **options)
        return FullyShardedDataParallel(model, **options)
    mesh = init_device_mesh("tenon", (2,))
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def batch(step):
    return torch.randn(24, 6, generator=torch.Generator().manual_seed(step))


def loss_of(outputs):
    return (outputs - 1).square().mean()


def sgd(model):
    """Unlike Adam, it shows a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train(model, part=0, parts=1, *, device="tenon", optimizer=None, steps=range(STEPS)):
    """On one of `parts` equal parts of each batch."""
    optimizer = optimizer or sgd(model)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model(batch(step).chunk(parts)[part].to(device))).backward()
        optimizer.step()
    return model


def whole(tensor):
    if isinstance(tensor, DTensor):
        tensor = tensor.to("tenon").full_tensor()
    return tensor.detach().cpu().clone()


def weights(model):
    return [whole(parameter) for parameter in model.parameters()]


def assert_like_one_process(results, make=build, steps=range(STEPS), **tolerance):
    """`results` has each rank's weights."""
    want = weights(train(make(), device="cpu", steps=steps))
    assert not torch.equal(want[0], weights(make())[0])
    for got in results:
        torch.testing.assert_close(got, want, **tolerance)
        torch.testing.assert_close(got, results[0], rtol=0, atol=0)
