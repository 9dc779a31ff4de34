"""Replacements for functions of torch.distributed, which the patch table names.

Each takes the stock function first, and hands it the calls that do not involve Tenon.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_Stock = Callable[..., Any]
_LINE_BYTES = 160
_P2P_TRACING = "enable_p2p_compilation"


def _tenon_group(group: Any, device_type: str) -> Any:
    """The group, if this rank is in it and Tenon's backend serves that kind of device there."""
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    config = c10d._world.pg_backend_config.get(group, "")
    return group if f"{device_type}:tenon" in config.split(",") else None


def _root_of(group: Any, dst: int | None, group_dst: int | None) -> int:
    if dst is None and group_dst is None:
        dst = 0
    return c10d._canonicalize_group_rank(group, dst, group_dst, return_global=False)


def _describe(tensor: torch.Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{dtype} {list(tensor.shape)} on {tensor.device.type}"


# ---- gather


class _GatherPlan:
    """Tells every rank what each sends and what the root expects, in one small collective."""

    def __init__(
        self, tensor: torch.Tensor, slots: Sequence[torch.Tensor], root: int, group: Any
    ) -> None:
        self._group, rank, world = group, group.rank(), group.size()
        # For each rank: the root that it names, its number of slots, what it sends, and its slot.
        lines = [[""] * 4 for _ in range(world)]
        lines[rank][:3] = str(root), str(len(slots)), _describe(tensor)
        for line, slot in zip(lines, slots if rank == root else (), strict=False):
            line[3] = _describe(slot)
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
        rows = self._table.view(-1, 4, _LINE_BYTES).tolist()
        lines = [[bytes(text).rstrip(b"\0").decode() for text in row] for row in rows]
        fault = next(self._faults(lines), None)
        if fault is not None:
            raise ValueError(f"gather on group {self._group.group_name}: {fault}")
        return len({sent for _, _, sent, _ in lines}) == 1

    @staticmethod
    def _faults(lines: list[list[str]]) -> Iterator[str]:
        root, world = int(lines[0][0]), len(lines)
        if not 0 <= root < world:
            yield f"the root is rank {root}, but the group has {world} ranks."
        for rank, (named, _, _, _) in enumerate(lines):
            if int(named) != root:
                yield f"rank 0 names rank {root} as the root, but rank {rank} names rank {named}."
        for rank, (_, count, _, _) in enumerate(lines):
            if int(count) != (world if rank == root else 0):
                yield (
                    f"rank {rank} passed a gather_list of {count} tensors. The root, rank {root}, "
                    f"must pass {world}, and the other ranks none."
                )
        for rank, (_, _, sent, slot) in enumerate(lines):
            if sent != slot:
                yield (
                    f"rank {rank} sends {sent}, but gather_list[{rank}] on rank {root} is {slot}. "
                    "Each slot must match what its rank sends."
                )
            if sent.split()[0] != lines[0][2].split()[0]:
                yield f"rank 0 sends {lines[0][2]}, and rank {rank} {sent}. The dtypes must agree."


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
    stock: _Stock,
    tensor: torch.Tensor,
    gather_list: list[torch.Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    plain = isinstance(tensor, torch.Tensor) and not torch.overrides.has_torch_function((tensor,))
    ours = _tenon_group(group, tensor.device.type) if plain else None
    if ours is None:
        return stock(tensor, gather_list, dst, group, async_op, group_dst)
    slots, root = gather_list or [], _root_of(ours, dst, group_dst)
    c10d._check_tensor_list(slots, "gather_list")
    plan = _GatherPlan(tensor, slots, root, ours)
    if not async_op and plan.check():
        return stock(tensor, gather_list, dst, group, async_op, group_dst)

    nothing = [tensor.new_empty(0)] * ours.size()
    sends = [tensor if rank == root else empty for rank, empty in enumerate(nothing)]
    # Slots that cannot fit are left out, so that the root raises the plan's error, as all do.
    fits = (
        ours.rank() == root
        and len(slots) == ours.size()
        and slots[root].shape == tensor.shape
        and {(slot.dtype, slot.device) for slot in slots} == {(tensor.dtype, tensor.device)}
    )
    if not fits and ours.rank() == root:
        sends = nothing
    work = dist.all_to_all(slots if fits else nothing, sends, ours, async_op)
    return _CheckedWork(plan, work) if async_op else None


def _gather_object(
    stock: _Stock,
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
) -> Any:
    """Stock pads every rank's pickle to the size of the largest."""
    ours = _tenon_group(group, "tenon")
    if ours is None:
        return stock(obj, object_gather_list, dst, group, group_dst)
    root, rank, world = _root_of(ours, dst, group_dst), ours.rank(), ours.size()
    c10d._validate_output_list_for_rank(rank, root, object_gather_list)
    pickled, length = c10d._object_to_tensor(obj, c10d._get_object_coll_device(ours), ours)
    lengths = [torch.empty_like(length) for _ in range(world)]
    dist.all_gather(lengths, length, ours)

    incoming = [int(each) if rank == root else 0 for each in lengths]
    outgoing = [len(pickled) if each == root else 0 for each in range(world)]
    received = pickled.new_empty(sum(incoming))
    dist.all_to_all_single(received, pickled, incoming, outgoing, ours)
    if object_gather_list:
        for sender, part in enumerate(received.split(incoming)):
            object_gather_list[sender] = c10d._tensor_to_object(part, len(part), ours)
    return None


# ---- batch_isend_irecv


def _batch_faults(ops: list[dist.P2POp], world: int) -> Iterator[str]:
    device = ops[0].tensor.device
    for index, op in enumerate(ops):
        if op.tensor.device != device:
            yield f"operation {index} is on {op.tensor.device}, but operation 0 is on {device}"
        if op.tensor.layout != torch.strided:
            yield f"operation {index} has a tensor of layout {op.tensor.layout}"
        if not 0 <= op.group_peer < world:
            yield f"operation {index} names rank {op.group_peer}, but the group has {world} ranks"
        if not 0 <= op.tag < 2**31 - 1:
            yield f"operation {index} has tag {op.tag}, which is not from 0 to 2**31 - 2"
    # Only a contiguous tensor is sure to own every byte between its ends.
    spans = sorted(
        (op.tensor.data_ptr(), op.tensor.nbytes, index)
        for index, op in enumerate(ops)
        if op.tensor.is_contiguous() and op.tensor.numel() > 0
    )
    for position, (start, size, first) in enumerate(spans):
        for other_start, _, second in itertools.islice(spans, position + 1, None):
            if other_start >= start + size:
                break
            if dist.irecv in (ops[first].op, ops[second].op):
                yield f"operations {first} and {second} share memory, and one of them writes it"


def _batch_isend_irecv(stock: _Stock, p2p_op_list: list[dist.P2POp]) -> Any:
    """Stock gives the backend one group, but leaves it open on an error, and gives one Work."""
    if torch.compiler.is_compiling() and getattr(torch._dynamo.config, _P2P_TRACING, False):
        return stock(p2p_op_list)
    if p2p_op_list:
        c10d._check_p2p_op_list(p2p_op_list)
    ours = p2p_op_list and _tenon_group(p2p_op_list[0].group, p2p_op_list[0].tensor.device.type)
    if not ours:
        return stock(p2p_op_list)
    for fault in _batch_faults(p2p_op_list, ours.size()):
        raise ValueError(
            f"batch_isend_irecv on group {ours.group_name}: {fault}. Nothing was sent."
        )
    works = stock(p2p_op_list)
    return works * len(p2p_op_list) if len(works) == 1 else works


# ---- DistributedDataParallel


def _verify_params_across_processes(
    stock: _Stock, process_group: Any, params: Sequence[torch.Tensor], logger: Any = None
) -> None:
    """Stock raises only on ranks that differ from rank 0, which goes on to wait for them."""
    if _tenon_group(process_group, "tenon") is not None:
        models: list[Any] = [None] * process_group.size()
        mine = [(_describe(each), f"laid out with strides {each.stride()}") for each in params]
        dist.all_gather_object(models, mine, process_group)
        ranks = dist.get_process_group_ranks(process_group)
        for index, row in enumerate(itertools.zip_longest(*models, fillvalue=("absent", ""))):
            for versions in zip(*row, strict=True):
                if len(set(versions)) > 1:
                    sides = _name_sides(ranks, versions)
                    raise RuntimeError(
                        f"DDP needs the same model on every rank, but parameter {index} is {sides}."
                    )
    stock(process_group, params, logger)


def _name_sides(ranks: list[int], versions: Sequence[str]) -> str:
    holders: dict[str, list[str]] = {}
    for rank, version in zip(ranks, versions, strict=True):
        holders.setdefault(version, []).append(f"rank {rank}")
    return " and ".join(f"{version} ({', '.join(names)})" for version, names in holders.items())
