"""Trains a small network with FSDP2 on Tenon. Copy it, and put in your own model and data.

torchrun --standalone --nproc-per-node 2 examples/fsdp_minimal.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_tenon  # noqa: F401  (registers the "tenon" device and its collectives)

STEPS = 100
BATCH = 32  # For each rank.


def main() -> None:
    local_rank = int(os.environ["LOCAL_RANK"])  # torchrun sets it.
    torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    dist.init_process_group("tenon")
    rank, world = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # Every rank must start from the same weights.
    model = nn.Sequential(
        nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    ).to("tenon")

    # Each rank keeps a slice of every parameter. A layer is gathered whole only while it runs.
    mesh = init_device_mesh("tenon", (world,))
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    # The optimizer comes after fully_shard, which replaces the parameters.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    data = torch.Generator().manual_seed(1 + rank)  # Each rank has data of its own.
    for step in range(1, STEPS + 1):
        inputs = torch.randn(BATCH, 8, generator=data).to("tenon")
        targets = inputs.sin().sum(dim=1, keepdim=True)

        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()  # This also averages the gradients over the ranks.
        optimizer.step()
        optimizer.zero_grad()

        if step == 1 or step % 10 == 0:
            mean_loss = loss.detach()
            dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step:3}  loss {mean_loss.item():.5f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
