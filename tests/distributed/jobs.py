"""Programs for real launchers: `-m tests.distributed.jobs JOB FOLDER`.

Each rank saves what its job returns in the folder.
"""

import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.distributed.training import batch, build, loss_of, sgd, train, weights
from tests.distributed.trouble import await_file, failure_of, ones, recovers, set_timeout, works
from torch_tenon.distributed import transport

RESTART_STEPS = 6


def sum_of_more_than_dev_shm_holds(group):
    x = torch.full((20 << 20,), 1.5, device="tenon")
    assert x.nbytes > shutil.disk_usage("/dev/shm").total == 64 << 20
    dist.all_reduce(x, group=group)
    return x.min().item(), x.max().item()


def on_two_machines(rank, world, folder):
    mesh = init_device_mesh("tenon", (2, 2), mesh_dim_names=("across", "within"))
    groups = [None, mesh.get_group("across"), mesh.get_group("within")]
    works(rank, world)
    result = {
        "transports": [transport(group) for group in groups],
        "large": sum_of_more_than_dev_shm_holds(groups[2]),
        "weights": weights(train(fully_shard(build(), mesh=mesh), rank, world)),
    }
    dist.barrier()
    set_timeout(2)
    if rank != 2:
        result["stall"] = failure_of(lambda: dist.all_reduce(ones()))
        (folder / f"gave_up{rank}").touch()
    for peer in (0, 1, 3):  # A rank that begins the repair no longer looks stalled.
        await_file(folder / f"gave_up{peer}")
    recovers(rank, world)
    return result


def sends_and_leaves(rank, world, folder):
    """The receiver comes late, and answers the first messages while the last is on its way."""
    sums = []
    for attempt in range(3):
        group, left = dist.new_group(), folder / f"left{attempt}"
        dist.all_reduce(torch.ones(1), group=group)
        if rank == 0:
            for number in range(4):
                dist.send(torch.full((8000,), float(number)), 1, group)
            dist.destroy_process_group(group)
            del group
            left.touch()
        else:
            await_file(left)
            for _ in range(4):
                dist.recv(inbox := torch.empty(8000), 0, group)
                sums.append(inbox.sum().item())
            dist.destroy_process_group(group)
        dist.barrier()
    return {"sums": sums}


def in_two_containers(rank, world, folder):
    result = {"transport": transport(), "large": sum_of_more_than_dev_shm_holds(None)}
    if rank == 1:
        os._exit(0)
    return {**result, "death": failure_of(dist.barrier)}


def with_checkpoints(rank, world, folder):
    """Under torchrun, rank 1 is killed in the middle of the first attempt's fourth step."""
    model = fully_shard(build(), mesh=init_device_mesh("tenon", (world,)))
    optimizer = sgd(model)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first = max((int(each.parent.name) for each in folder.glob("*/.metadata")), default=0)
    if first:
        dcp.load(saved := state(), checkpoint_id=folder / str(first))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    for step in range(first, RESTART_STEPS):
        if (rank, step, os.environ.get("TORCHELASTIC_RESTART_COUNT")) == (1, 3, "0"):
            model[2].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        train(model, rank, world, optimizer=optimizer, steps=[step])
        if step % 2 == 1:
            dcp.save(state(), checkpoint_id=folder / str(step + 1))
    trained = weights(model)
    return {"first": first, "weights": trained, "loss": loss_of(model(batch(0).to("tenon"))).item()}


def main(job, folder):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.tenon.set_device(int(os.environ["LOCAL_RANK"]))
    launched = "MASTER_ADDR" in os.environ
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        method = "env://" if launched else f"file://{folder}/store"
        dist.init_process_group("tenon", method, rank=rank, world_size=world)
    result = globals()[job](rank, world, folder)
    torch.save(
        {**result, "warnings": [str(each.message) for each in caught]}, folder / f"{rank}.pt"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
