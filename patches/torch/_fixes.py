"""Replacements for what stock torch gets wrong on any plugin's device."""

import functools
import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.dlpack import DLDeviceType

from torch_tenon import _device
from torch_tenon.distributed._backend import backend_of

from .._substitutes import Overlay, with_globals

_Stock = Callable[..., Any]
_splits: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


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
    # A subgroup inherits the default group's device, which stock expects any backend to serve.
    bound = kwargs.get("device_id")
    if bound is not None and bound.type == "tenon" and "tenon" not in backend:
        kwargs["device_id"] = None
    return stock(group_size, group_rank, global_ranks_in_group, backend, *args, **kwargs)


def _split_group(stock: _Stock, parent_pg: Any = None, *args: Any, **kwargs: Any) -> Any:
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
        names["torch"] = Overlay(torch, device=lambda _cuda: torch.device("tenon"))
    return with_globals(stock, **names)(parent_pg, *args, **kwargs)


def _barrier(
    stock: _Stock,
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
        if "tenon" not in kinds:
            group = Overlay(chosen, barrier=barrier)
    return stock(group, async_op, device_ids, *args, **kwargs)


def _check_comm_hook(stock: _Stock, self: Any, hook: Any) -> None:
    """Stock knows the bfloat16 hooks by their names. Its other checks still apply."""
    if self.device_type == "tenon" and getattr(hook, "__name__", "").startswith("bf16_compress"):
        hook = functools.update_wrapper(functools.partial(hook), hook)
        hook.__name__ = "hook"
    stock(self, hook)


def _stage(stock: _Stock, self: Any, state_dict: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        devices = {each.device for each in tree_leaves(state_dict) if torch.is_tensor(each)}
    # The tensors may also be inside objects that only the stager looks into.
    indices = {each.index for each in devices if each.type == "tenon"}
    if _device.is_initialized():
        for index in {*indices, _device.current_device()}:
            _device.current_stream(index).synchronize()
    if indices and not any(each.type == "cuda" for each in devices):
        # It would register the memory with CUDA, which does nothing for this device.
        self._state_dict_stager.pin_memory = False
    return stock(self, state_dict, **kwargs)


def _adjust_loss_options(stock: _Stock, *args: Any, **kwargs: Any) -> Any:
    """The CPU's choices need nothing that the device lacks."""
    args, kwargs = tree_map_only(
        torch.device, lambda d: torch.device("cpu") if d.type == "tenon" else d, (args, kwargs)
    )
    return stock(*args, **kwargs)


def _fast_path_switch(stock: Callable[[], bool]) -> Callable[[], bool]:
    """A plain function, because TorchScript compiles the layers that call it."""

    @functools.wraps(stock)
    def get_fastpath_enabled() -> bool:
        # Dynamo traces the original only under its own name, which is now this function's.
        wanted = (
            torch.backends.mha._is_fastpath_enabled if torch.compiler.is_compiling() else stock()
        )
        return wanted and not torch.is_autocast_enabled("tenon")

    return get_fastpath_enabled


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
