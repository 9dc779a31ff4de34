"""Makes, connects and closes the groups of the `"tenon"` backend."""

import atexit
import os
import sys
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_tenon import _device
from torch_tenon._C import distributed as _native
from torch_tenon._name import DEVICE

from ._rendezvous import rendezvous

ProcessGroupTenon = _native.ProcessGroupTenon


def is_tenon_available() -> bool:
    """Whether `init_process_group("tenon")` can work: a driver is loaded, and torch has Gloo."""
    return _device.is_available() and dist.is_gloo_available()


def backend_of(group: dist.ProcessGroup | None) -> Any:
    """The group's ProcessGroupTenon, or None if Tenon did not create it."""
    group = c10d._get_default_group() if group is None else group
    device = torch.device(DEVICE)
    if not isinstance(group, dist.ProcessGroup) or device not in group._device_types:
        return None
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around it, if that patch is off.
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, ProcessGroupTenon) else None


def require_backend(group: dist.ProcessGroup | None, caller: str) -> Any:
    backend = backend_of(group)
    if backend is None:
        member = group is None or isinstance(group, dist.ProcessGroup)
        found = f"has the backend {dist.get_backend(group)!r}" if member else "lacks this rank"
        raise ValueError(f"{caller} needs a group that Tenon created, but this one {found}.")
    return backend


def transport(group: dist.ProcessGroup | None = None) -> str:
    """What carries the group's collectives on device tensors.

    It is `"driver"`, `"gloo"`, or `"driver+gloo"`: the driver within each machine, and Gloo
    between them.
    """
    return str(require_backend(group, "transport")._transport())


def recent_collectives(group: dist.ProcessGroup | None = None) -> list[dict[str, Any]]:
    """This rank's latest calls on the group, oldest first. Any thread may ask."""
    return list(require_backend(group, "recent_collectives")._recent_calls())


def _likely_device() -> int:
    """Many scripts choose their device only after making the group."""
    local_rank = os.environ.get("LOCAL_RANK", "")
    guess = int(local_rank) % _device.device_count() if local_rank.isdecimal() else 0
    return _device.current_device() or guess


def connect(
    backend: Any,
    store: dist.Store,
    name: str,
    timeout: timedelta,
    parent: Any = None,
    color: int = 0,
) -> None:
    def make_gloo(keys: dist.Store, purpose: str, limit: timedelta) -> Any:
        prefixed = dist.PrefixStore(f"gloo/{purpose}", keys)
        gloo: Any = dist.ProcessGroupGloo(prefixed, backend.rank(), backend.size(), limit)
        # A rank that went on to destroy the group would fail a peer that is still connecting.
        gloo.barrier().wait()
        return gloo

    if refusal := backend._connect(store, _likely_device(), make_gloo, parent, color):
        warnings.warn(
            f"Gloo will serve group {name} through host memory, because the driver declined it: "
            f"{refusal}",
            RuntimeWarning,
            stacklevel=2,
        )


def _make_group(
    store: dist.Store, name: str, rank: int, world: int, timeout: timedelta, parent: Any, color: int
) -> Any:
    _device.init()
    backend = ProcessGroupTenon(name, rank, world, timeout)
    store, _ = rendezvous(store, name, rank, world, timeout)
    connect(backend, store, name, timeout, parent, color)
    return backend


def _create(options: Any, _backend_options: Any) -> Any:
    # It splits no parent: ranks may call new_group at different points among its collectives.
    name, rank, size = options.group_id, options.group_rank, options.group_size
    return _make_group(options.store, name, rank, size, options.timeout, None, 0)


def _close_all() -> None:
    """While Python can still serve the groups' threads, and the peers can still be answered."""
    backends = [backend for group in c10d._world.pg_map if (backend := backend_of(group))]
    try:
        # After an uncaught exception, the peers may never make the pending calls.
        for backend in () if hasattr(sys, "last_value") else backends:
            backend._flush()
    finally:
        for backend in backends:
            backend._disconnect("was closed at exit")


ProcessGroupTenon._set_group_maker(_make_group)
dist.Backend.register_backend(DEVICE, _create, extended_api=True, devices=["cpu", DEVICE])
atexit.register(_close_all)
