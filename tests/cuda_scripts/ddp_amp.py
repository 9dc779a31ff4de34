"""A DDP and AMP script that knows only CUDA and NCCL. It prints what it saw, as JSON."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 12


def make_problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
    inputs = torch.randn(STEPS * 16, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    return model, optimizer, inputs, inputs.sum(1, keepdim=True)


def train(rank, world, init_method):
    assert torch.cuda.is_available()
    assert dist.is_nccl_available()
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    dist.init_process_group("nccl", init_method, rank=rank, world_size=world, device_id=device)

    model, optimizer, inputs, targets = make_problem()
    model = nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[rank])
    mine = TensorDataset(inputs[rank::world], targets[rank::world])
    scaler = torch.amp.GradScaler("cuda", init_scale=256.0, enabled=device.type == "cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    losses = torch.zeros(STEPS, device="cuda")
    for step, (x, y) in enumerate(DataLoader(mine, 16 // world, pin_memory=True)):
        with torch.autocast(device.type, torch.float16):
            output = model(x.to(device, non_blocking=True))
            loss = nn.functional.mse_loss(output, y.cuda(non_blocking=True))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        scaler.step(optimizer)
        scaler.update()
        losses[step] = loss.detach()
    end.record()
    dist.all_reduce(losses, dist.ReduceOp.AVG, dist.new_group(backend="nccl"))
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 < torch.cuda.max_memory_allocated(device)

    seen = [None] * world
    weight = model.module[0].weight.tolist()
    dist.all_gather_object(
        seen, [str(output.device), str(output.dtype), scaler.get_scale(), weight]
    )
    if rank == 0:
        print(json.dumps({"backend": dist.get_backend(), "losses": losses.tolist(), "ranks": seen}))
    dist.barrier(device_ids=[rank])
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
    else:
        count = torch.cuda.device_count()
        torch.multiprocessing.spawn(train, (count, f"file://{sys.argv[1]}"), count)
