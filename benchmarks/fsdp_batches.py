"""An FSDP2 step with its collectives as batches, beside one that packs them, on any driver.

torchrun --nproc-per-node 2 -m benchmarks.fsdp_batches
"""

import argparse
import contextlib
import json
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torch_tenon import patches
from torch_tenon.distributed import recent_collectives

# The layers in each of FSDP's groups, their width as a part of --width, what is added to that, and
# the dtype of the reduction. Each layer has a matrix and three vectors.
CASES = {
    "large": (4, 1, 0, torch.bfloat16),
    "widened": (4, 1, 0, torch.float32),
    "padded and unaligned": (4, 1, 1, torch.bfloat16),
    "small": (32, 1 / 16, 0, torch.bfloat16),
}


def step_seconds(model: nn.Module, rows: torch.Tensor) -> float:
    dist.barrier()
    start = time.perf_counter()
    model(rows).sum().backward()
    model.zero_grad()
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def measure(layers: int, width: int, reduce_dtype: torch.dtype, steps: int) -> dict[str, float]:
    mesh = init_device_mesh("tenon", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    rows = torch.randn(256, width, device="tenon")
    medians = {}
    for side in ("batches", "packed"):
        with patches.disabled("fsdp_copies") if side == "packed" else contextlib.nullcontext():
            model = nn.Sequential()
            for _ in range(4):
                parts = [(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers)]
                model.append(nn.Sequential(*(module for pair in parts for module in pair)))
                fully_shard(model[-1], mesh=mesh, mp_policy=policy)
            fully_shard(model, mesh=mesh, mp_policy=policy)
            times = [step_seconds(model, rows) for _ in range(2 + steps)]
        if ("as a batch" in recent_collectives()[-1]["detail"]) != (side == "batches"):
            raise SystemExit("This needs several ranks, on a driver with the batch extension.")
        medians[f"{side}_ms"] = round(1e3 * statistics.median(times[2:]), 3)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    torch.accelerator.set_device_index(
        int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
    )
    dist.init_process_group("tenon")
    for name, (layers, part, extra, dtype) in CASES.items():
        medians = measure(layers, int(options.width * part) + extra, dtype, options.steps)
        if dist.get_rank() == 0:
            print(json.dumps({"case": name, **medians}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
