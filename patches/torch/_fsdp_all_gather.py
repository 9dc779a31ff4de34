"""FSDP2's all-gather, straight into the memory of the unsharded parameters.

Stock gathers a group into one flat buffer, and copies each parameter out of that. Here each has a
buffer of its own, whose memory the parameter takes over when FSDP would copy. Until then the
parameter has none, as FSDP expects: it may reshard meanwhile, or drop a prefetch.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torch_tenon import _device
from torch_tenon._C import distributed as _native

from .._patch import Stock
from ._call_checks import describe, takes_batches

_Layout = tuple[tuple[int, torch.dtype], ...]
"""The length and dtype of each buffer."""


class _Buffers:
    """Memory of the stream that computes, which other streams may write after `ready`."""

    def __init__(self, stream: Any, layout: _Layout) -> None:
        self.stream, self.layout, self.device = stream, layout, stream.device
        self.tensors = [torch.empty(n, dtype=dtype, device=self.device) for n, dtype in layout]
        self.ready = stream.record_event()
        # These two are for _Spares.
        self.parameter: Any = None
        self.spare: _Buffers | None = None

    def lend_to(self, *streams: Any) -> None:
        """If FSDP drops the buffers without a wait, the next use of their memory waits instead."""
        self.guard = weakref.finalize(self, _wait_for, self.stream, streams)
        self.guard.atexit = False  # type: ignore[misc]


class _Spares(threading.local):
    """Buffers that are allocated one layer early, so that their all-gather can overlap that layer.

    Memory that was allocated later might still be in use by the layer. FSDP keeps each result of a
    forward pass until the next has come, so a spare goes with it, and is freed with it if unused.
    """

    def __init__(self) -> None:
        # By a group's first parameter: what was gathered after it in the last pass.
        self._following: weakref.WeakKeyDictionary[Any, _Layout] = weakref.WeakKeyDictionary()
        self._latest: Callable[[], _Buffers | None] = lambda: None

    def prepare(self, after: _Buffers, parameter: Any, stream: Any) -> None:
        self._latest, after.parameter = weakref.ref(after), parameter
        if layout := self._following.get(parameter):
            after.spare = _Buffers(stream, layout)

    def take(self, stream: Any, layout: _Layout) -> _Buffers:
        if (latest := self._latest()) and latest.parameter:
            self._following[latest.parameter] = layout
            spare, latest.spare, latest.parameter = latest.spare, None, None
            if spare and (spare.stream, spare.layout) == (stream, layout):
                return spare
        return _Buffers(stream, layout)


_spares = _Spares()


def _wait_for(stream: Any, others: tuple[Any, ...]) -> None:
    for other in others:
        stream.wait_stream(other)


def _is_plain(parameter: Any) -> bool:
    """Whether stock would do no more to its shard than convert and gather it."""
    local = parameter.sharded_param._local_tensor
    return (
        not parameter.offload_to_cpu
        and parameter.fsdp_placement.dim == 0
        and type(local) is torch.Tensor
        and not hasattr(local, "fsdp_pre_all_gather")
    )


def _shard_of(parameter: Any) -> Any:
    if parameter.sharded_state.name == "SHARDED":
        return parameter._sharded_param_data
    return parameter._sharded_post_forward_param_data


def _all_gather(
    stock: Stock,
    fsdp_params: list[Any],
    group: Any,
    async_op: bool,
    all_gather_copy_in_stream: Any,
    all_gather_stream: Any,
    device: torch.device,
    all_gather_comm: Any,
) -> Any:
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp

    streams = (all_gather_copy_in_stream, all_gather_stream)
    applies = type(all_gather_comm) is fsdp.DefaultAllGather and takes_batches(group, device)
    if not applies or not all(map(_is_plain, fsdp_params)):
        return stock(fsdp_params, group, async_op, *streams, device, all_gather_comm)

    world, rank = group.size(), group.rank()
    shards = [_shard_of(parameter) for parameter in fsdp_params]
    lengths = [shard.numel() for shard in shards]
    dtypes = [p.param_dtype or shard.dtype for p, shard in zip(fsdp_params, shards, strict=True)]
    layout = tuple((world * n, dtype) for n, dtype in zip(lengths, dtypes, strict=True))
    buffers = _spares.take(_device.current_stream(device), layout)
    buffers.lend_to(*streams)
    options = torch._C._distributed_c10d.AllgatherOptions()
    options.asyncOp = async_op
    all_gather_copy_in_stream.wait_event(buffers.ready)
    # The program may change a shard before it waits for an asynchronous call.
    if async_op or dtypes != [shard.dtype for shard in shards]:
        parts = [t.narrow(0, rank * n, n) for t, n in zip(buffers.tensors, lengths, strict=True)]
        with torch.no_grad(), _device.stream(all_gather_copy_in_stream):
            torch._foreach_copy_(parts, shards)
        shards = parts
    all_gather_stream.wait_stream(all_gather_copy_in_stream)
    with torch.no_grad(), _device.stream(all_gather_stream):
        work = _native.as_batch(
            lambda: group.allgather_into_tensor_coalesced(buffers.tensors, shards, options)
        )
        if not async_op and work is not None:
            work.wait()
    return fsdp.AllGatherResult(
        buffers,  # type: ignore[arg-type]
        all_gather_stream.record_event(),
        work if async_op else None,
        [[dtype] for dtype in dtypes],
        [[length] for length in lengths],
        lengths,
    )


def _copy_out(
    stock: Stock, all_gather_result: Any, fsdp_params: list[Any], group: Any, **options: Any
) -> None:
    buffers, event, work, dtypes, lengths, _ = all_gather_result
    if not isinstance(buffers, _Buffers):
        stock(all_gather_result, fsdp_params, group, **options)
        return
    stream, world = _device.current_stream(buffers.device), group.size()
    stream.wait_event(event)
    if work is not None:
        work.wait()
    buffers.guard.detach()
    if stream != buffers.stream:
        for tensor in buffers.tensors:
            tensor.record_stream(stream)
    for parameter, length, dtype in zip(fsdp_params, lengths, dtypes, strict=True):
        parameter.init_all_gather_outputs(length, dtype, world, buffers.device)
    outputs = [output for parameter in fsdp_params for output in parameter.all_gather_outputs]
    for output, tensor in zip(outputs, buffers.tensors, strict=True):
        if (output.shape, output.dtype) != (tensor.shape, tensor.dtype):
            raise RuntimeError(
                f"FSDP gathered {describe(tensor)} for a parameter that was {describe(output)}. "
                "A parameter cannot change after its first all-gather."
            )
    _native.move_storages(outputs, buffers.tensors)
    in_forward = work is None and torch._C._current_graph_task_id() == -1
    if in_forward and _computes_apart(buffers.device):
        _spares.prepare(buffers, fsdp_params[0], stream)


@functools.cache
def _computes_apart(device: torch.device) -> bool:
    """Otherwise the host waits for each collective, and nothing overlaps."""
    return not _device.get_device_properties(device).host_addressable
