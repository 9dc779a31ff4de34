"""Takes DDP and FSDP out of a step that a failure has cut short.

Left as they are, DDP refuses the next step, and FSDP adds the stale gradients to it or never
finishes its backward pass. A group does not know its wrappers, so they are searched for.
"""

import contextlib
import gc
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# FSDP has no public way to drop a step, so its private state is reset. The patch `fsdp_reset`
# allows that by setting this to a function, which is called before each reset.
before_fsdp_reset: Callable[[], None] | None = None


class Wrappers:
    """The DDP and FSDP models that use any of `groups`."""

    def __init__(self, groups: list[dist.ProcessGroup]) -> None:
        kinds: dict[type, Any] = {DistributedDataParallel: _Ddp}
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            kinds |= {fsdp.FullyShardedDataParallel: _Fsdp1, fsdp.FSDPModule: _Fsdp2}
        # Some may be half built, or half collected, so `is_root` assumes nothing of them.
        models = _instances_of(tuple(kinds))
        found = [kinds[kind](each) for each in models for kind in kinds if isinstance(each, kind)]
        self._steps = [
            step
            for step in found
            if step.is_root()
            and any(each in groups for each in (*step.groups(), *_groups_of_layers(step.model)))
        ]

    def any_cut_short(self) -> bool:
        """Whether one is in the middle of a pass that is no longer running."""
        callers = {frame.f_code for frame, _ in traceback.walk_stack(None)}
        in_forward = torch.nn.Module._call_impl.__code__ in callers
        if in_forward or torch._C._current_graph_task_id() != -1:
            return False
        return any(step.is_in_a_pass() for step in self._steps)

    def abandon_steps(self) -> None:
        for step in self._steps:
            step.abandon()


def _instances_of(kinds: tuple[type, ...]) -> list[Any]:
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # Frozen objects are not listed.
    # isinstance would run the code of proxies.
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    if was_frozen:
        gc.freeze()
    return found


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


def _groups_of_layers(model: Any) -> list[Any]:
    """As SyncBatchNorm and tensor parallelism have, beside the wrapper's own."""
    meshes = {each.device_mesh for each in model.parameters() if hasattr(each, "device_mesh")}
    groups = [vars(layer).get("process_group") for layer in model.modules()]
    for mesh in meshes:
        # A mesh outlives its groups, and raises when asked for one that was destroyed.
        with contextlib.suppress(RuntimeError, ValueError):
            groups += mesh.get_all_groups()
    return groups


class _Ddp:
    def __init__(self, model: Any) -> None:
        self.model = model

    def is_root(self) -> bool:
        return "reducer" in vars(self.model)

    def groups(self) -> list[Any]:
        return [self.model.process_group]

    def is_in_a_pass(self) -> bool:
        try:
            self.model._check_reducer_finalized()
        except RuntimeError:
            return True
        return False

    def abandon(self) -> None:
        model = self.model
        hooks = model._forward_pre_hooks.values()
        if not any(isinstance(hook, _AgreeOnBuckets) for hook in hooks):
            _AgreeOnBuckets(model)
        model._update_process_group(model.process_group)
        # Under no_sync(), it depends on how far this rank had got.
        model.require_forward_param_sync = True


class _AgreeOnBuckets:
    """DDP sorts its gradients into new buckets in its second step, so a failure there can leave the
    ranks with different ones. This hook evens them out at the next step, where all ranks are."""

    def __init__(self, model: Any) -> None:
        self._were_rebuilt = model._has_rebuilt_buckets
        self._handle = model.register_forward_pre_hook(self)

    def __call__(self, model: Any, _inputs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        everywhere = torch.tensor(int(self._were_rebuilt), device=model.device)
        dist.all_reduce(everywhere, dist.ReduceOp.MIN, model.process_group)
        self._were_rebuilt = bool(everywhere)
        if not self._were_rebuilt and model.static_graph:
            _learn_the_graph_again(model)
        elif not self._were_rebuilt:
            model.reducer._push_all_rebuilt_params()
            model.reducer._rebuild_buckets()
            # So that it sorts them again, in the order in which the gradients come.
            model.reducer._reset_state()
        self._handle.remove()


def _learn_the_graph_again(model: Any) -> None:
    """What the reducer counted in a first step that was cut short cannot be reset."""
    model.reducer._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, static_graph=True)
    model.reducer._set_static_graph()
    model.logger._set_static_graph()
    model._static_graph_delay_allreduce_enqueued = False
    for hook, state in model._comm_hooks:
        dist._register_comm_hook(model.reducer, state, hook)


class _Fsdp2:
    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def _root(self) -> Any:
        return self.model._get_fsdp_state()

    def is_root(self) -> bool:
        try:
            return bool(self._root._is_root)
        except (AssertionError, AttributeError):
            return False

    def groups(self) -> list[Any]:
        names = ("shard_process_group", "replicate_process_group")
        shards = self._shards()
        infos = [info for each in shards for info in (each.mesh_info, each.post_forward_mesh_info)]
        return [getattr(info, name, None) for info in infos for name in names]

    def is_in_a_pass(self) -> bool:
        step = self._root._state_ctx
        return step.iter_forward_root is not None or step.post_backward_final_callback_queued

    def abandon(self) -> None:
        if not _may_reset_fsdp():
            return
        for each in self._shards():
            each.lazy_init()  # The failure may have come in the middle of it.
            # The reset would wait for it, and so raise its failure again.
            each._all_gather_result = None
            for parameter in each.fsdp_params:
                # Newer versions have a property here, for the gradient below.
                if "unsharded_accumulated_grad" in vars(parameter):
                    parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
        if hasattr(self.model, "reset_iter_state"):
            self.model.reset_iter_state()
        else:
            _reset_early_fsdp2(self._root, self._shards())

    def _shards(self) -> list[Any]:
        return [each for state in self._root._state_ctx.all_states for each in _param_groups(state)]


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


class _Fsdp1:
    def __init__(self, model: Any) -> None:
        self.model = model

    def is_root(self) -> bool:
        return bool(vars(self.model).get("_is_root"))

    def groups(self) -> list[Any]:
        names = ("process_group", "_inter_node_pg")
        states = getattr(self.model, "_all_fsdp_states", [self.model])
        return [getattr(each, name, None) for each in states for name in names]

    def is_in_a_pass(self) -> bool:
        # FSDP sets this only once it has begun to run.
        in_backward = getattr(self.model, "_post_backward_callback_queued", False)
        return in_backward or self.model.training_state.name == "FORWARD_BACKWARD"

    def abandon(self) -> None:
        """What FSDP does at the end of a backward pass, with the gradients thrown away."""
        from torch.distributed.fsdp import _common_utils

        if not _may_reset_fsdp():
            return
        root = self.model
        order = root._exec_order_data
        if order.is_first_iter and not order.handles_pre_forward_order and not self.is_in_a_pass():
            # It has not run, and the failure may have come while it was setting itself up.
            order.all_handles.clear()
            root._reset_lazy_init()
            return
        # The order of the first step decides what is prefetched, and some rank may lack part of it.
        order.next_iter()
        order._iter, order.handles_pre_forward_order = 0, []
        root._post_backward_callback_queued = False
        for state in root._all_fsdp_states:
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
            handle._prefetched = False
            handle._pre_forward_order_index = handle._post_forward_index = None
