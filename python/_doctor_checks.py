"""The doctor's checks. They need the plugin, so each runs in a process of its own."""

import dataclasses
import datetime
import importlib
import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torch_tenon import _device, patches
from torch_tenon._C import device as _native
from torch_tenon._name import DEVICE
from torch_tenon.patches._table import TABLE


def settled_patches() -> list[dict[str, Any]]:
    """Imports what the patches wait for, which shows whether they fit."""
    for patch in TABLE:
        on_torch = patch.module.partition(".")[0] == "torch" and not patch.group
        if on_torch and patch.applies_to(torch.__version__):
            importlib.import_module(patch.module)
    return [dataclasses.asdict(status) for status in patches.status()]


def _notes_on(driver: dict[str, Any]) -> list[str]:
    """What a usable driver could do better with."""
    if driver.get("name") != "opencl" or driver["has_kernels"]:
        return []
    if os.environ.get("TENON_OPENCL_BLAS") == "0":
        return ["TENON_OPENCL_BLAS=0 turns CLBlast off"]
    return [
        "found no CLBlast (libclblast.so.1), whose matmul is tuned for many GPUs. Install "
        "libclblast1 with apt, or clblast from conda-forge"
    ]


def _notes_on_choice() -> list[str]:
    choice = _native.describe_choice().strip()
    return [f"these are the devices that are visible {choice}"] if choice else []


def _describe_driver() -> dict[str, Any]:
    devices = map(_device.get_device_properties, range(_device.device_count()))
    info = _native.driver_info() or {}
    return {
        **info,
        "notes": _notes_on(info) + _notes_on_choice(),
        "usable": _device.is_available(),
        "why_not": _native.why_no_driver(),
        "devices": [dataclasses.asdict(device) for device in devices],
    }


def _describe_plugin() -> dict[str, Any]:
    return {"torch": torch.__version__, "driver": _describe_driver(), "patches": settled_patches()}


def _train_and_resume(
    folder: Path, expect: Callable[[str, torch.Tensor, torch.Tensor], None]
) -> None:
    """What a real job does: a sharded step in mixed precision, and a checkpoint."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def build() -> Any:
        model = torch.nn.Embedding.from_pretrained(torch.zeros(2, 4), freeze=False).to(DEVICE)
        return fully_shard(
            model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )

    mesh = dist.init_device_mesh(DEVICE, (2,))
    model, resumed = build(), build()
    # More uses of one token than a sum in bfloat16 could count.
    model(torch.tensor([0] * 512 + [1]).to(DEVICE)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    want = torch.tensor([[-512.0], [-1.0]]).expand(2, 4)
    expect("fsdp", model.weight.full_tensor(), want)
    try:
        dcp.save(model.state_dict(), checkpoint_id=folder)
        dcp.load(resumed.state_dict(), checkpoint_id=folder)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise RuntimeError(f"the checkpoint failed: {cause}") from None
    expect("checkpoint", resumed.weight.full_tensor(), want)


def _self_test(rank_text: str, store: str) -> dict[str, Any]:
    """One of two ranks. The values are small whole numbers, which every dtype holds exactly."""
    rank, passed = int(rank_text), []
    _device.set_device(rank % _device.device_count())

    def expect(check: str, got: torch.Tensor, want: torch.Tensor) -> None:
        if not torch.equal(got.cpu(), want):
            raise RuntimeError(f"{check} gave {got.tolist()}, and should give {want.tolist()}")
        passed.append(check)

    x = torch.arange(4.0).reshape(2, 2)
    weight = x.to(DEVICE).requires_grad_()
    expect("copy", weight, x)
    # A driver warns here if it lacks a library that it can do without.
    with warnings.catch_warnings(record=True, action="always") as lacks:
        expect("matmul", weight @ weight, x @ x)
        image, window = torch.ones(1, 8, 4, 4).to(DEVICE), torch.ones(8, 8, 3, 3).to(DEVICE)
        expect("convolution", torch.conv2d(image, window), torch.full((1, 8, 2, 2), 72.0))
    expect("backward", torch.autograd.grad(weight.square().sum(), weight)[0], 2 * x)
    with torch.autocast(DEVICE, torch.bfloat16):
        expect("autocast", weight @ weight, (x @ x).bfloat16())

    timeout = datetime.timedelta(seconds=60)
    with warnings.catch_warnings(record=True, action="always") as notices:
        dist.init_process_group(DEVICE, f"file://{store}", timeout, world_size=2, rank=rank)
        total, mine = (x + rank).to(DEVICE), (x + rank).to(DEVICE)
        dist.all_reduce(total)
    expect("all_reduce", total, 2 * x + 1)
    both = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(both, mine)
    expect("all_gather", torch.stack(both), torch.stack([x, x + 1]))
    dist.reduce_scatter(total, both)
    expect("reduce_scatter", total, 2 * (x + rank))
    dist.broadcast(mine, src=1)
    expect("broadcast", mine, x + 1)
    ranks: list[Any] = [None, None]
    dist.all_gather_object(ranks, rank)
    expect("all_gather_object", torch.tensor(ranks), torch.arange(2))
    _train_and_resume(Path(store).with_name("checkpoint"), expect)
    dist.destroy_process_group()
    told = [str(notice.message) for notice in (*(lacks or ()), *(notices or ()))]
    return {"passed": passed, "warnings": told}


def main() -> None:
    """Takes a file for the result, the name of a check, and that check's arguments."""
    checks: dict[str, Any] = {
        "plugin": _describe_plugin,
        "driver": _describe_driver,
        "self_test": _self_test,
    }
    result, check, *arguments = sys.argv[1:]
    Path(result).write_text(json.dumps(checks[check](*arguments)))
