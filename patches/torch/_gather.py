"""`gather` and `gather_object`, which take unequal sizes and raise a fault on every rank."""

import zlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_tenon._name import DEVICE

from .._patch import Stock
from ._call_checks import describe, flaws, tenon_group

_FIELDS, _LINE_BYTES = 5, 160


def _root_of(group: Any, dst: int | None, group_dst: int | None) -> int:
    if dst is None and group_dst is None:
        dst = 0
    return c10d._canonicalize_group_rank(group, dst, group_dst, return_global=False)


def _root_faults(roots: Sequence[int], counts: Sequence[int], list_name: str) -> Iterator[str]:
    """Takes the root that each rank names, and the length of its list."""
    root, world = roots[0], len(roots)
    if not 0 <= root < world:
        yield f"the root is rank {root}, but the group has {world} ranks."
    for rank, named in enumerate(roots):
        if named != root:
            yield f"rank 0 names rank {root} as the root, but rank {rank} names rank {named}."
    for rank, count in enumerate(counts):
        if count != (world if rank == root else 0):
            yield (
                f"rank {rank} passed {list_name} of length {count}. The root, rank {root}, must "
                f"pass one of length {world}, and the other ranks none."
            )


def _own_faults(tensor: torch.Tensor, slots: Sequence[torch.Tensor]) -> Iterator[str]:
    for flaw in flaws(tensor, written=False):
        yield f"sends {flaw}."
    for index, slot in enumerate(slots):
        for flaw in flaws(slot, written=True):
            yield f"has as gather_list[{index}] {flaw}."
        if slot.device != tensor.device:
            yield (
                f"has gather_list[{index}] on {slot.device}, but its own tensor on "
                f"{tensor.device}. They must be on one device."
            )


class _GatherPlan:
    """Tells every rank what each sends and what the root expects, in one small collective."""

    def __init__(
        self, tensor: torch.Tensor, slots: Sequence[torch.Tensor], root: int, group: Any
    ) -> None:
        self._group, rank, world = group, group.rank(), group.size()
        self.own_fault = next(_own_faults(tensor, slots), "")
        # For each rank: its root, its number of slots, its own fault, what it sends, and its slot.
        lines = [[""] * _FIELDS for _ in range(world)]
        lines[rank][:4] = str(root), str(len(slots)), self.own_fault, describe(tensor)
        for line, slot in zip(lines, slots if rank == root else (), strict=False):
            line[4] = describe(slot)
        packed = bytearray().join(self._pack(text) for line in lines for text in line)
        self._table = torch.frombuffer(packed, dtype=torch.uint8).to(tensor.device)
        self._work = dist.all_reduce(self._table, dist.ReduceOp.MAX, group, async_op=True)

    @staticmethod
    def _pack(text: str) -> bytes:
        data = text.encode()
        if len(data) > _LINE_BYTES:
            data = data[: _LINE_BYTES - 12] + b"... %08x" % zlib.crc32(data)
        return data.ljust(_LINE_BYTES, b"\0")

    def check(self, timeout: timedelta = timedelta(0)) -> bool:
        """Raises the same error on every rank, or says whether all send the same shape."""
        self._work.wait(timeout)
        rows = self._table.view(-1, _FIELDS, _LINE_BYTES).tolist()
        lines = [[bytes(text).rstrip(b"\0").decode() for text in row] for row in rows]
        fault = next(self._faults(lines), None)
        if fault is not None:
            raise ValueError(f"gather on group {self._group.group_name}: {fault}")
        return len({sent for *_, sent, _ in lines}) == 1

    @staticmethod
    def _faults(lines: list[list[str]]) -> Iterator[str]:
        roots, counts, own_faults, sends, slots = zip(*lines, strict=True)
        yield from _root_faults([*map(int, roots)], [*map(int, counts)], "a gather_list")
        yield from (f"rank {rank} {fault}" for rank, fault in enumerate(own_faults) if fault)
        for rank, (sent, slot) in enumerate(zip(sends, slots, strict=True)):
            if sent != slot:
                yield (
                    f"rank {rank} sends {sent}, but gather_list[{rank}] on rank {roots[0]} is "
                    f"{slot}. Each slot must match what its rank sends."
                )
            if sent.split()[0] != sends[0].split()[0]:
                yield f"rank 0 sends {sends[0]}, and rank {rank} {sent}. The dtypes must agree."


class _CheckedWork(dist.Work):
    """An asynchronous gather may not wait for its peers, so its plan is checked afterwards."""

    def __init__(self, plan: _GatherPlan, work: Any) -> None:
        super().__init__()
        self._plan, self._work = plan, work

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._plan.check(timeout)
        return bool(self._work.wait(timeout))

    def is_completed(self) -> bool:
        return bool(self._work.is_completed())

    def get_future(self) -> Any:
        def checked(future: Any) -> Any:
            self._plan.check()
            return future.value()

        return self._work.get_future().then(checked)


def _gather(
    stock: Stock,
    tensor: torch.Tensor,
    gather_list: list[torch.Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    plain = isinstance(tensor, torch.Tensor) and not torch.overrides.has_torch_function((tensor,))
    ours = tenon_group(group, tensor.device.type) if plain else None
    # A coalescing block would hold the plan's all-reduce back.
    if ours is None or ours in c10d._world.pg_coalesce_state:
        return stock(tensor, gather_list, dst, group, async_op, group_dst)
    if torch.compiler.is_compiling():
        # The plan is made of bytes and text, on which some versions of Dynamo fail.
        untraced = torch.compiler.disable(_gather)
        return untraced(stock, tensor, gather_list, dst, group, async_op, group_dst)
    slots, root = gather_list or [], _root_of(ours, dst, group_dst)
    c10d._check_tensor_list(slots, "gather_list")
    plan = _GatherPlan(tensor, slots, root, ours)
    if not async_op and plan.check():
        return stock(tensor, gather_list, dst, group, async_op, group_dst)

    sends = receives = [torch.empty(0, dtype=tensor.dtype, device=tensor.device)] * ours.size()
    # A rank whose tensors cannot fit takes part with none, and raises the plan's error as all do.
    fits = ours.rank() != root or (
        len(slots) == ours.size()
        and slots[root].shape == tensor.shape
        and all(slot.dtype == tensor.dtype for slot in slots)
    )
    if fits and not plan.own_fault:
        sends = [tensor if rank == root else empty for rank, empty in enumerate(sends)]
        receives = slots if ours.rank() == root else receives
    work = dist.all_to_all(receives, sends, ours, async_op)
    return _CheckedWork(plan, work) if async_op else None


def _gather_object(
    stock: Stock,
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
    *args: bool,
    **kwargs: bool,
) -> Any:
    """Stock pads every rank's pickle to the size of the largest.

    The last arguments are `weights_only`, which newer versions of torch take.
    """
    ours = tenon_group(group, DEVICE)
    if ours is None:
        return stock(obj, object_gather_list, dst, group, group_dst, *args, **kwargs)
    root, rank, world = _root_of(ours, dst, group_dst), ours.rank(), ours.size()
    device = c10d._get_object_coll_device(ours)
    pickled, length = c10d._object_to_tensor(obj, device, ours, *args, **kwargs)
    # Stock allows a list that is too long.
    mine = length.new_tensor([root, min(len(object_gather_list or ()), world), len(pickled)])
    table = mine.new_empty(world, len(mine))
    dist.all_gather(list(table), mine, ours)
    roots, counts, lengths = zip(*table.tolist(), strict=True)
    for fault in _root_faults(roots, counts, "an object_gather_list"):
        raise ValueError(f"gather_object on group {ours.group_name}: {fault}")

    incoming = [each if rank == root else 0 for each in lengths]
    outgoing = [len(pickled) if each == root else 0 for each in range(world)]
    received = pickled.new_empty(sum(incoming))
    dist.all_to_all_single(received, pickled, incoming, outgoing, ours)
    if object_gather_list:
        for sender, part in enumerate(received.split(incoming)):
            object_gather_list[sender] = c10d._tensor_to_object(
                part, len(part), ours, *args, **kwargs
            )
    return None
