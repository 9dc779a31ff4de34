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

from torch_tenon.distributed._backend import ProcessGroupTenon

_Stock = Callable[..., Any]
_FIELDS, _LINE_BYTES = 5, 160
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


def _flaws(tensor: torch.Tensor, written: bool) -> Iterator[str]:
    """What the backend would refuse, but only on this rank and with the call under way."""
    if tensor.layout != torch.strided:
        yield f"a tensor of layout {tensor.layout}"
    elif written and torch._debug_has_internal_overlap(tensor) == 1:
        yield "an expanded tensor, which cannot be written"


def _create_process_group_wrapper(stock: _Stock, wrapped_pg: Any, *args: Any, **kwargs: Any) -> Any:
    ours = isinstance(wrapped_pg, ProcessGroupTenon)
    return wrapped_pg if ours else stock(wrapped_pg, *args, **kwargs)


# ---- gather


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
    for flaw in _flaws(tensor, written=False):
        yield f"sends {flaw}."
    for index, slot in enumerate(slots):
        for flaw in _flaws(slot, written=True):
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
        lines[rank][:4] = str(root), str(len(slots)), self.own_fault, _describe(tensor)
        for line, slot in zip(lines, slots if rank == root else (), strict=False):
            line[4] = _describe(slot)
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
    stock: _Stock,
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
    ours = _tenon_group(group, "tenon")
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


# ---- batch_isend_irecv


def _batch_faults(ops: list[dist.P2POp], world: int) -> Iterator[str]:
    device = ops[0].tensor.device
    for index, op in enumerate(ops):
        if op.tensor.device != device:
            yield f"operation {index} is on {op.tensor.device}, but operation 0 is on {device}"
        for flaw in _flaws(op.tensor, written=op.op is dist.irecv):
            yield f"operation {index} has {flaw}"
        if not 0 <= op.group_peer < world:
            yield f"operation {index} names rank {op.group_peer}, but the group has {world} ranks"
        if not 0 <= op.tag < 2**31 - 1:
            yield f"operation {index} has tag {op.tag}, which is not from 0 to 2**31 - 2"
    # Only a contiguous tensor is sure to own every byte between its ends. A wrapper subclass has
    # none, and its address is 0.
    spans = sorted(
        (op.tensor.data_ptr(), op.tensor.nbytes, index)
        for index, op in enumerate(ops)
        if op.tensor.is_contiguous() and op.tensor.numel() > 0 and op.tensor.data_ptr()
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
    try:
        works = stock(p2p_op_list)
    except BaseException:
        # Or every later all-reduce would join the open batch, and return without running.
        c10d._world.pg_coalesce_state.pop(ours, None)
        raise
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
