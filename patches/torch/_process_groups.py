"""Replacements for the functions that make process groups, and for `barrier`."""

import hashlib
import weakref
from typing import Any

import torch
import torch.distributed as dist

from torch_tenon import _device
from torch_tenon._name import DEVICE
from torch_tenon.distributed._backend import ProcessGroupTenon, backend_of

from .._patch import Stock
from .._substitutes import Overlay, with_globals

_splits: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _new_process_group(
    stock: Stock,
    group_size: int,
    group_rank: int,
    global_ranks_in_group: list[int],
    backend: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Beneath `init_process_group`, since scripts often import that name before the plugin."""
    if backend == dist.Backend.UNDEFINED and _device.is_available():
        backend = dist.Backend(DEVICE)
    # A subgroup inherits the default group's device, which stock expects any backend to serve.
    bound = kwargs.get("device_id")
    if bound is not None and bound.type == DEVICE and DEVICE not in backend:
        kwargs["device_id"] = None
    made = stock(group_size, group_rank, global_ranks_in_group, backend, *args, **kwargs)
    if backend == "fake" and isinstance(group := made[0], dist.ProcessGroup):
        fake = group._get_backend(torch.device("cpu"))
        group._register_backend(torch.device(DEVICE), group.BackendType.CUSTOM, fake)
    return made


def _create_process_group_wrapper(stock: Stock, wrapped_pg: Any, *args: Any, **kwargs: Any) -> Any:
    ours = isinstance(wrapped_pg, ProcessGroupTenon)
    return wrapped_pg if ours else stock(wrapped_pg, *args, **kwargs)


def _split_group(stock: Stock, parent_pg: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stock's name for the child depends on how many other groups the rank is in."""
    if not (dist.is_initialized() and backend_of(parent_pg)):
        return stock(parent_pg, *args, **kwargs)
    parent: Any = parent_pg or dist.group.WORLD

    def name(ranks: list[int], use_hashed_name: bool) -> str:
        _splits[parent] = _splits.get(parent, 0) + 1
        return hashlib.sha256(
            f"{parent.group_name} {_splits[parent]} {ranks}".encode()
        ).hexdigest()[:16]

    names: dict[str, Any] = {"_process_group_name": name}
    if torch.__version__.startswith("2.11."):  # It asks the parent for its CUDA backend.
        names["torch"] = Overlay(torch, device=lambda _cuda: torch.device(DEVICE))
    return with_globals(stock, **names)(parent_pg, *args, **kwargs)


def _barrier(
    stock: Stock,
    group: Any = None,
    async_op: bool = False,
    device_ids: list[int] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stock takes `device_ids` for the accelerator's, even if the group does not serve that."""
    chosen: Any = dist.group.WORLD if group is None else group

    def barrier(opts: Any) -> Any:
        kind = "cpu" if "cpu" in kinds or not kinds else kinds[0]
        opts.device = torch.device(kind, opts.device.index)
        return chosen.barrier(opts=opts)

    if isinstance(chosen, dist.ProcessGroup) and isinstance(device_ids, list):
        kinds = [each.type for each in chosen._device_types]
        if DEVICE not in kinds:
            group = Overlay(chosen, barrier=barrier)
    return stock(group, async_op, device_ids, *args, **kwargs)
