"""Trains with FSDP2 and the sharded scaler. Usage: PACKAGE DEVICE SAVE_TO [RESUME_FROM]"""

import importlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

STEPS, OVERFLOWS_AT = 4, 1


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, step, ranks, *to):
    x = torch.randn(2, 16, 8, generator=torch.Generator().manual_seed(step))[ranks].to(*to)
    return (model(x).to(x.dtype) - x[..., :1]).square().mean()


def reference(steps):
    model = build().double()
    optimizer = sgd(model)
    for step in sorted(set(range(steps)) - {OVERFLOWS_AT}):
        optimizer.zero_grad()
        loss_of(model, step, slice(None), torch.float64).backward()
        optimizer.step()
    return model.state_dict()


def main(package, device, save_to, resume_from=None):
    importlib.import_module(package)
    dist.init_process_group(device)
    rank, module = dist.get_rank(), getattr(torch, device)
    assert dist.get_backend() == device
    model = getattr(build(), device)()
    fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
    optimizer, scaler, first = sgd(model), ShardedGradScaler(init_scale=1024), 0
    if resume_from:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments}
        dcp.load(state, checkpoint_id=resume_from)
        set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=state["optimizer"]
        )
        own = torch.load(Path(resume_from, f"{rank}.pt"))
        for name, shard in own["shards"].items():
            assert shard.device.type == shard.device_mesh.device_type == device
            assert torch.equal(shard.to_local(), weights[name].to_local())
        scaler.load_state_dict(own["scaler"])
        module.set_rng_state(own["random"])
        assert torch.equal(torch.rand(4, device=device), own["next draw"])
        first = own["step"]

    for step in range(first, first + STEPS):
        optimizer.zero_grad()
        factor = 1e30 if step == OVERFLOWS_AT and rank == 1 else 1
        scaler.scale(loss_of(model, step, rank, device) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    weights, moments = get_state_dict(model, optimizer)
    for name, want in reference(first + STEPS).items():
        assert getattr(weights[name], f"is_{device}")
        got = weights[name].full_tensor().cpu().double()
        torch.testing.assert_close(got, want, atol=2e-3, rtol=0)

    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=save_to)
    module.manual_seed(first + rank + 1)
    own = {"shards": weights, "scaler": scaler.state_dict(), "step": first + STEPS}
    own |= {"random": module.get_rng_state(), "next draw": torch.rand(4, device=device)}
    torch.save(own, Path(save_to, f"{rank}.pt"))
    print(f"step {own['step']} on {module.get_device_name()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
