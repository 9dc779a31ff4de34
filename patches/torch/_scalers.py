"""Replacements for methods of torch's loss scalers. Each takes the stock method first.

The stock classes are changed in place, which reaches subclasses and scripts that imported them
before the plugin. It also leaves their state, and so their `state_dict`, as it is.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from torch_tenon import _device
from torch_tenon._name import DEVICE

from .._patch import Stock


def _serves_tenon(scaler: GradScaler) -> bool:
    return scaler.is_enabled() and str(scaler._device).partition(":")[0] == DEVICE


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def _local_gradients(optimizer: Optimizer) -> dict[torch.device, list[torch.Tensor]]:
    """Plain tensors: given DTensors, the unscale operator would add all-reduces of its own."""
    by_device = defaultdict(list)
    for parameter in _parameters(optimizer):
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse and parameter.grad.dtype == torch.float16:
            # Duplicate entries may overflow only once they are summed.
            parameter.grad = parameter.grad.float().coalesce().half()
        grad = getattr(parameter.grad, "_local_tensor", parameter.grad)
        values = grad._values() if grad.is_sparse else grad
        if values.numel() > 0:
            by_device[values.device].append(values)
    return by_device


def _groups_that_must_agree(optimizer: Optimizer, chosen: Any) -> list[Any]:
    """The chosen group, after those of any mesh that spreads a parameter beyond it."""
    if not dist.is_initialized():
        return []
    members = set(dist.get_process_group_ranks(chosen or dist.group.WORLD))
    meshes = dict.fromkeys(getattr(each, "device_mesh", None) for each in _parameters(optimizer))
    wider = [mesh for mesh in meshes if mesh and not members >= set(mesh.mesh.flatten().tolist())]
    return [*(group for mesh in wider for group in mesh.get_all_groups()), chosen]


class _ShardedGradScaler:
    """The methods that FSDP's ShardedGradScaler gets."""

    @staticmethod
    def initialize(stock: Stock, self: GradScaler, *args: Any, **kwargs: Any) -> None:
        if not args and "device" not in kwargs and _device.is_available():
            kwargs["device"] = DEVICE
        stock(self, *args, **kwargs)

    @staticmethod
    def unscale(stock: Stock, self: GradScaler, optimizer: Optimizer) -> None:
        """The base class's method lacks only the all-reduce, which `unscale_grads` has."""
        (GradScaler.unscale_ if _serves_tenon(self) else stock)(self, optimizer)

    @staticmethod
    def unscale_grads(
        stock: Stock,
        self: Any,
        optimizer: Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool = True,
    ) -> Any:
        """The ranks agree here, because a fused optimizer's step does not call `unscale_`."""
        if not _serves_tenon(self):
            return stock(self, optimizer, inv_scale, found_inf, allow_fp16)
        with torch.no_grad():
            for device, grads in _local_gradients(optimizer).items():
                flag = found_inf.to(device)
                torch._amp_foreach_non_finite_check_and_unscale_(grads, flag, inv_scale.to(device))
                if flag is not found_inf:
                    found_inf.copy_(flag)
        # Not a sum: fused optimizers take the flag to be 0 or 1.
        for group in _groups_that_must_agree(optimizer, self.process_group):
            dist.all_reduce(found_inf, dist.ReduceOp.MAX, group=group)
        return {found_inf.device: found_inf}


def _kernel_cannot_skip(optimizer: Optimizer) -> bool:
    """Whether a fused optimizer would go wrong if it were left to skip a step by itself.

    Adam reads the flag for offloaded parameters without waiting for its copy. SGD keeps the
    uninitialised momentum buffers of a skipped first step.
    """
    if any(parameter.is_cpu for parameter in _parameters(optimizer)):
        return True
    return any(
        group.get("momentum") and not any(optimizer.state.get(each) for each in group["params"])
        for group in optimizer.param_groups
    )


def _step(stock: Stock, self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Where need be, the host decides whether to step, as it does for unfused optimizers."""
    fused = vars(optimizer).get("_step_supports_amp_scaling")
    if not (fused and _serves_tenon(self) and _kernel_cannot_skip(optimizer)):
        return stock(self, optimizer, *args, **kwargs)
    state = self._per_optimizer_states[id(optimizer)]
    if state["stage"] is OptState.READY:
        # Not unscale_, which refuses the float16 gradients that a fused optimizer accepts.
        scale, _ = self._check_scale_growth_tracker("step")
        inverse, flag = scale.double().reciprocal().float(), torch.zeros_like(scale)
        state["found_inf_per_device"] = self._unscale_grads_(optimizer, inverse, flag, True)
        state["stage"] = OptState.UNSCALED
    optimizer._step_supports_amp_scaling = False
    try:
        return stock(self, optimizer, *args, **kwargs)
    finally:
        optimizer._step_supports_amp_scaling = fused


def _replicate(stock: Stock, self: Any, device: torch.device) -> Any:
    """Stock starts copying the scale to the CPU, and reads it at once."""
    copy = stock(self, device)
    if device.type == "cpu" and self.master.device.type == DEVICE:
        _device.current_stream(self.master.device).synchronize()
    return copy
