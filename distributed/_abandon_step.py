"""Takes DDP and FSDP out of a step that a failed collective has cut short.

Left as they are, DDP refuses the next step, and FSDP adds the stale gradients to it or never
finishes its backward pass. A group does not know its wrappers, so they are searched for.
"""

import contextlib
import gc
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# FSDP has no public way to drop a step, so its private state is reset. The patch `fsdp_reset`
# allows that by setting this to a function, which is called before each reset.
before_fsdp_reset: Callable[[], None] | None = None


def abandon_steps(group: dist.ProcessGroup) -> None:
    resets: dict[type, Any] = {DistributedDataParallel: _reset_ddp}
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        resets |= {fsdp.FullyShardedDataParallel: _reset_fsdp1, fsdp.FSDPModule: _reset_fsdp2}
    # isinstance would run the code of proxies.
    for wrapper in [each for each in gc.get_objects() if issubclass(type(each), tuple(resets))]:
        for kind, reset in resets.items():
            if isinstance(wrapper, kind):
                reset(wrapper, group)


def _may_reset_fsdp() -> bool:
    if before_fsdp_reset is None:
        warnings.warn(
            "The patch 'fsdp_reset' is off, so an FSDP model keeps the gradients and the state of "
            "the step that failed. Build that model again before you go on.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    before_fsdp_reset()
    return True


def _layers_use(model: Any, group: dist.ProcessGroup) -> bool:
    """As SyncBatchNorm and tensor parallelism do, beside the wrapper's own groups."""
    meshes = {each.device_mesh for each in model.parameters() if hasattr(each, "device_mesh")}
    groups = [vars(layer).get("process_group") for layer in model.modules()]
    for mesh in meshes:
        # A mesh outlives its groups, and raises when asked for one that was destroyed.
        with contextlib.suppress(RuntimeError, ValueError):
            groups += mesh.get_all_groups()
    return any(each is group for each in groups)


def _reset_ddp(model: Any, group: dist.ProcessGroup) -> None:
    if hasattr(model, "reducer") and _layers_use(model, group):
        model._update_process_group(model.process_group)


def _reset_fsdp2(model: Any, group: dist.ProcessGroup) -> None:
    root = model._get_fsdp_state()
    if not root._is_root:
        return
    shards = [each for state in root._state_ctx.all_states for each in _param_groups(state)]
    names = ("shard_process_group", "replicate_process_group")
    infos = [info for each in shards for info in (each.mesh_info, each.post_forward_mesh_info)]
    own = any(getattr(info, name, None) is group for info in infos for name in names)
    if not (own or _layers_use(model, group)) or not _may_reset_fsdp():
        return
    for each in shards:
        # The reset would wait for it, and so raise its failure again.
        each._all_gather_result = None
        for parameter in each.fsdp_params:
            # Newer versions have a property here, for the gradient below.
            if "unsharded_accumulated_grad" in vars(parameter):
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
    else:
        _reset_early_fsdp2(root, shards)


def _param_groups(state: Any) -> list[Any]:
    """In torch 2.11, a module has at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _reset_early_fsdp2(root: Any, shards: list[Any]) -> None:
    """Before torch 2.13, FSDP2 has no reset of its own."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    # The buffers that are dropped below may be in use on FSDP's side streams.
    root._device_handle.synchronize(root._device)
    streams, step = root._comm_ctx, root._state_ctx
    streams.all_gather_state = streams.reduce_scatter_state = None
    streams.reduce_scatter_states, streams.post_forward_order = [], []
    step.iter_forward_root, step.post_backward_final_callback_queued = None, False
    for state in step.all_states:
        state._training_state = TrainingState.IDLE
        state._modules_to_run_forward.clear()
    for each in shards:
        each._training_state, each._post_forward_indices = TrainingState.IDLE, []
        each._post_reduce_event = each._reshard_after_forward_event = None
        each._all_reduce_state = each._partial_reduce_output = None
        each._to_sharded()


def _reset_fsdp1(root: Any, group: dist.ProcessGroup) -> None:
    """What FSDP does at the end of a backward pass, with the gradients thrown away."""
    from torch.distributed.fsdp import _common_utils

    if not getattr(root, "_is_root", False):
        return
    states = root._all_fsdp_states
    names = ("process_group", "_inter_node_pg")
    own = any(getattr(state, name, None) is group for state in states for name in names)
    if not (own or _layers_use(root, group)) or not _may_reset_fsdp():
        return
    root._exec_order_data.next_iter()
    root._post_backward_callback_queued = False
    for state in states:
        state.training_state = _common_utils.TrainingState.IDLE
        if not (handle := state._handle):
            continue
        flat = handle.flat_param
        flat.grad, flat._post_backward_called = None, False
        vars(flat).pop("_saved_grad_shard", None)
        if hook := vars(flat).pop("_post_backward_hook_state", None):
            hook[-1].remove()
        handle._training_state = _common_utils.HandleTrainingState.IDLE
        # Even if it looks sharded: FSDP takes a buffer that is allocated to be gathered.
        handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
        handle.post_reshard()
        handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = False
        handle._prefetched, handle._post_forward_index = False, None
