"""What the replacements of torch.distributed's functions ask about a call."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_tenon._name import DEVICE
from torch_tenon.distributed._backend import ProcessGroupTenon


def tenon_group(group: Any, device_type: str) -> Any:
    """The group, if this rank is in it and Tenon's backend serves that kind of device there."""
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    config = c10d._world.pg_backend_config.get(group, "")
    return group if f"{device_type}:{DEVICE}" in config.split(",") else None


def takes_batches(group: Any, device: torch.device) -> bool:
    """Whether the group has peers, and a driver that runs a collective over a list of buffers."""
    if device.type != DEVICE or torch.compiler.is_dynamo_compiling():
        return False
    if group is None or group.size() == 1 or tenon_group(group, DEVICE) is None:
        return False
    backend = group._get_backend(device)
    return isinstance(backend, ProcessGroupTenon) and bool(backend._takes_batches())


def describe(tensor: torch.Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{dtype} {list(tensor.shape)} on {tensor.device.type}"


def flaws(tensor: torch.Tensor, written: bool) -> Iterator[str]:
    """What the backend would refuse, but only on this rank and with the call under way."""
    if tensor.layout != torch.strided:
        yield f"a tensor of layout {tensor.layout}"
    elif written and torch._debug_has_internal_overlap(tensor) == 1:
        yield "an expanded tensor, which cannot be written"
