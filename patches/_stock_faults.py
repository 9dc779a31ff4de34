"""Replacements for what stock torch gets wrong on any plugin's device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import DLDeviceType

from torch_tenon import _device

_Stock = Callable[..., Any]


def _new_process_group(
    stock: _Stock,
    group_size: int,
    group_rank: int,
    global_ranks_in_group: list[int],
    backend: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Beneath `init_process_group`, since scripts often import that name before the plugin."""
    if backend == dist.Backend.UNDEFINED and _device.is_available():
        backend = dist.Backend("tenon")
    return stock(group_size, group_rank, global_ranks_in_group, backend, *args, **kwargs)


def _barrier(
    stock: _Stock,
    group: Any = None,
    async_op: bool = False,
    device_ids: list[int] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stock takes `device_ids` for the accelerator's, even if the group does not serve that."""
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, dist.ProcessGroup) and torch.device("tenon") not in chosen._device_types:
        device_ids = None
    return stock(group, async_op, device_ids, *args, **kwargs)


def _power_sgd_hook(stock: _Stock, state: Any, bucket: dist.GradBucket) -> Any:
    """The freed memory is the current stream's, so that waits before it can reuse any."""
    future = stock(state, bucket)
    if bucket.buffer().device.type == "tenon" and state.iter >= state.start_powerSGD_iter:
        future.wait()
    return future


def _byteswap(stock: _Stock, self: torch.UntypedStorage, dtype: torch.dtype) -> None:
    if self.device.type != "tenon":
        stock(self, dtype)
        return
    on_cpu = self.cpu()
    stock(on_cpu, dtype)
    self.copy_(on_cpu)


def _dlpack_device(stock: _Stock, self: torch.Tensor) -> Any:
    if self.device.type != "tenon" or torch.overrides.has_torch_function_unary(self):
        return stock(self)
    return DLDeviceType.kDLExtDev, self.device.index


def _export_dlpack(stock: _Stock, *args: Any, **kwargs: Any) -> Any:
    """The consumer knows nothing of our streams. Waiting last covers a copy made for it too."""
    capsule = stock(*args, **kwargs)
    tensor = (*args, *kwargs.values())[0]
    if tensor.device.type == "tenon":
        _device.current_stream(tensor.device).synchronize()
    return capsule
