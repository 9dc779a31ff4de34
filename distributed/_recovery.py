"""Makes groups usable again after a failure, in place."""

import hashlib
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_tenon._C import distributed as _native

from ._abandon_step import Wrappers
from ._backend import backend_of, connect, require_backend
from ._rendezvous import rendezvous

_REASON = "was reinitialized"


def reinit_process_group(
    group: dist.ProcessGroup | None = None, rebuild_link: bool = True, *, step: int | None = None
) -> None:
    """Makes a group usable again in place. Every rank of the group must call it.

    Ranks that are waiting for this one in a collective get an error, so that they can follow. If
    any rank has failed, in a collective or by itself, the DDP and FSDP wrappers that use the group
    drop the step that they were in. The default group is then repaired with all its subgroups.

    With `rebuild_link=False` the ranks only meet, and keep their connections if none has failed.
    If every rank gives the `step` that it means to repeat, the call raises unless they agree.
    """
    backend = require_backend(group, "reinit_process_group")
    group = c10d._get_default_group() if group is None else group
    _repair(group, backend, rebuild_link)
    if step is not None:
        _check_steps(backend, step)


def _repair(group: dist.ProcessGroup, backend: Any, rebuild_link: bool) -> None:
    is_default = group is c10d._get_default_group()
    subgroups = [each for each in c10d._world.pg_map if each is not group and backend_of(each)]
    groups = [group, *subgroups] if is_default else [group]
    backends = [backend_of(each) for each in groups]
    wrappers = Wrappers(groups)

    healthy = (
        sys.exc_info()[1] is None
        and not wrappers.any_cut_short()
        and not any(each._has_failed() for each in backends)
        and (backend._flush_briefly() if rebuild_link else backend._flush())
    )
    for each in backends:
        each._leave()
        if not healthy:
            each._abandon(_REASON)
    try:
        store, healthy = _meet(group, healthy)
    finally:
        for each in backends:
            each._rejoin()
    if healthy:
        if rebuild_link:
            backend._disconnect(_REASON)
            connect(backend, store, group.group_name, _timeout(group))
        return

    for each in backends:
        each._abandon(_REASON)
    if is_default:
        _native.discard_failures()
    wrappers.abandon_steps()
    connect(backend, store, group.group_name, _timeout(group))
    if is_default:
        # In the order of their making, on which the ranks have agreed once already.
        for each in _held_by_all_members(subgroups, backend):
            connect(backend_of(each), _meet(each)[0], each.group_name, _timeout(each))
        # A rank that went on could fail again while a peer is still being repaired.
        _gather(backend, [0])


def _check_steps(backend: Any, step: int) -> None:
    steps = _gather(backend, [step]).flatten().tolist()
    for rank, other in enumerate(steps):
        if other != steps[0]:
            raise RuntimeError(
                f"Rank 0 is at step {steps[0]}, but rank {rank} is at step {other}, so their "
                "weights differ. The group has been repaired: load a checkpoint on every rank."
            )


def _gather(backend: Any, numbers: list[int]) -> torch.Tensor:
    """A row for each rank."""
    own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    rows = own.new_empty(backend.size(), len(own))
    backend.allgather(list(rows), own).wait()
    return rows


def _timeout(group: dist.ProcessGroup) -> timedelta:
    timeout: timedelta = backend_of(group).options._timeout
    return timeout


def _meet(group: dist.ProcessGroup, healthy: bool = False) -> tuple[dist.Store, bool]:
    store = dist.PrefixStore("tenon", c10d._get_process_group_store(group))
    return rendezvous(store, group.group_name, group.rank(), group.size(), _timeout(group), healthy)


def _held_by_all_members(groups: list[dist.ProcessGroup], world: Any) -> list[dist.ProcessGroup]:
    """A rank that has destroyed a group would leave the others waiting for it."""

    def digest(group: dist.ProcessGroup) -> int:
        identity = repr((group.group_name, dist.get_process_group_ranks(group)))
        return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7], "little")

    digests = [digest(group) for group in groups]
    most = int(_gather(world, [len(groups)]).max())
    held = _gather(world, digests + [-1] * (most - len(groups)))
    pairs = zip(groups, digests, strict=True)
    return [group for group, each in pairs if held.eq(each).sum() == group.size()]
