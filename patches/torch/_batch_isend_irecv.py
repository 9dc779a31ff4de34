"""`batch_isend_irecv`, checked as a whole before anything is sent."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .._patch import Stock
from ._call_checks import flaws, tenon_group

_P2P_TRACING = "enable_p2p_compilation"


def _batch_faults(ops: list[dist.P2POp], world: int) -> Iterator[str]:
    device = ops[0].tensor.device
    for index, op in enumerate(ops):
        if op.tensor.device != device:
            yield f"operation {index} is on {op.tensor.device}, but operation 0 is on {device}"
        for flaw in flaws(op.tensor, written=op.op is dist.irecv):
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
        for later in range(position + 1, len(spans)):
            other_start, _, second = spans[later]
            if other_start >= start + size:
                break
            if dist.irecv in (ops[first].op, ops[second].op):
                yield f"operations {first} and {second} share memory, and one of them writes it"


def _batch_isend_irecv(stock: Stock, p2p_op_list: list[dist.P2POp]) -> Any:
    """Stock notes the open batch for all threads, so another's all-reduce would join it."""
    if torch.compiler.is_compiling() and getattr(torch._dynamo.config, _P2P_TRACING, False):
        return stock(p2p_op_list)
    if p2p_op_list:
        c10d._check_p2p_op_list(p2p_op_list)
    ours = p2p_op_list and tenon_group(p2p_op_list[0].group, p2p_op_list[0].tensor.device.type)
    if not ours:
        return stock(p2p_op_list)
    for fault in _batch_faults(p2p_op_list, ours.size()):
        raise ValueError(
            f"batch_isend_irecv on group {ours.group_name}: {fault}. Nothing was sent."
        )
    device = p2p_op_list[0].tensor.device
    ours._start_coalescing(device)
    try:
        for op in p2p_op_list:
            peer = {"group_dst" if op.op is dist.isend else "group_src": op.group_peer}
            op.op(op.tensor, group=op.group, tag=op.tag, **peer)
    except BaseException:
        # An empty batch takes its place, or the thread's later messages would join it.
        ours._start_coalescing(device)
        ours._end_coalescing(device)
        raise
    return [ours._end_coalescing(device)] * len(p2p_op_list)
