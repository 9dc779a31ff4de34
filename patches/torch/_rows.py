"""The rows that patch torch."""

from .._patch import Patch, Target
from . import (
    _batch_isend_irecv,
    _compile,
    _cuda_assumptions,
    _ddp,
    _dtensor_random,
    _fixes,
    _fused_sgd,
    _gather,
    _process_groups,
    _rpc,
    _scalers,
)
from ._scalers import _ShardedGradScaler

_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_C10D = "torch.distributed.distributed_c10d"


def _distributed(function: str) -> tuple[str, ...]:
    return f"{_C10D}:{function}", f"torch.distributed:{function}"


ROWS = (
    Patch(
        "sharded_grad_scaler",
        'Stock defaults to "cuda" and turns itself off, and with a fused optimizer skips a step '
        "only on the ranks that overflowed.",
        (
            Target(
                (f"{_SHARDED_SCALER}.__init__",), "self, device, ...", _ShardedGradScaler.initialize
            ),
            Target(
                (f"{_SHARDED_SCALER}.unscale_",),
                "self, optimizer",
                _ShardedGradScaler.unscale,
                bypasses_original=True,
            ),
            Target(
                (f"{_SHARDED_SCALER}._unscale_grads_",),
                "self, optimizer, inv_scale, found_inf, allow_fp16",
                _ShardedGradScaler.unscale_grads,
                bypasses_original=True,
            ),
        ),
    ),
    Patch(
        "grad_scaler",
        "Stock reads the scale for offloaded parameters before its copy has arrived, and leaves "
        "fused SGD with uninitialised momentum if the first step overflows.",
        (
            Target(
                ("torch.amp.grad_scaler:GradScaler.step",),
                "self, optimizer, args, kwargs",
                _scalers._step,
            ),
            Target(
                ("torch.amp.grad_scaler:_MultiDeviceReplicator.get",),
                "self, device",
                _scalers._replicate,
            ),
        ),
    ),
    Patch(
        "fused_sgd",
        "Stock's fused SGD refuses the sharded parameters of FSDP2.",
        (
            Target(
                ("torch.optim.sgd:_fused_sgd",),
                "params, grads, momentum_buffer_list, ...",
                _fused_sgd._fused_sgd,
            ),
        ),
    ),
    Patch(
        "init_process_group",
        "With no backend named, stock creates Tenon's but marks Gloo as the group's default, and "
        "DDP then fails. With a device_id, it refuses a Gloo subgroup.",
        (
            Target(
                (f"{_C10D}:_new_process_group_helper",),
                "group_size, group_rank, global_ranks_in_group, backend, ...",
                _process_groups._new_process_group,
            ),
        ),
    ),
    Patch(
        "barrier",
        "Once a plugin is loaded, stock's barrier with device_ids fails on other backends' groups.",
        (
            Target(
                _distributed("barrier"),
                "group, async_op, device_ids, ...",
                _process_groups._barrier,
            ),
        ),
    ),
    Patch(
        "dlpack",
        "Stock has no DLPack code for a renamed device, and exports its memory without waiting "
        "for the current stream.",
        (
            Target(
                ("torch:Tensor.__dlpack_device__",),
                "self",
                _fixes._dlpack_device,
                bypasses_original=True,
            ),
            Target(("torch:Tensor.__dlpack__",), "self, ...", _fixes._export_dlpack),
            Target(
                ("torch.utils.dlpack:to_dlpack", "torch:to_dlpack"),
                "tensor",
                _fixes._export_dlpack,
            ),
        ),
    ),
    Patch(
        "byteswap",
        "Stock swaps a storage's bytes through its pointer, which is wrong behind queued work and "
        "crashes on memory that the host cannot address.",
        (Target(("torch.storage:_StorageBase.byteswap",), "self, dtype", _fixes._byteswap),),
    ),
    Patch(
        "gather",
        "Ranks may send different shapes, and a slot of the wrong shape raises on every rank.",
        (
            Target(
                _distributed("gather"),
                "tensor, gather_list, dst, group, async_op, group_dst",
                _gather._gather,
                bypasses_original=True,
            ),
        ),
    ),
    Patch(
        "gather_object",
        "The root needs memory for the sum of the objects, not for the largest times the number "
        "of ranks.",
        (
            Target(
                _distributed("gather_object"),
                "obj, object_gather_list, dst, group, group_dst, weights_only?",
                _gather._gather_object,
                bypasses_original=True,
            ),
        ),
    ),
    Patch(
        "batch_isend_irecv",
        "The whole batch is checked before anything is sent, and each operation gets a Work.",
        (
            Target(
                (
                    *_distributed("batch_isend_irecv"),
                    "torch.distributed._functional_collectives:legacy_batch_p2p_ops",
                ),
                "p2p_op_list",
                _batch_isend_irecv._batch_isend_irecv,
                optional=True,
            ),
        ),
    ),
    Patch(
        "debug_wrapper",
        "With TORCH_DISTRIBUTED_DEBUG=DETAIL, stock's checks block asynchronous calls, ignore "
        "Ctrl-C and can misreport the other rank's call. Tenon's own take their place.",
        (
            Target(
                _distributed("_create_process_group_wrapper"),
                "wrapped_pg, ...",
                _process_groups._create_process_group_wrapper,
            ),
        ),
    ),
    Patch(
        "power_sgd",
        "Stock frees tensors that its callbacks' streams have yet to read. It waits for those "
        "only on CUDA, and beside a GPU it asks CUDA to wait for this device.",
        (
            Target(
                ("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook:powerSGD_hook",),
                "state, bucket",
                _cuda_assumptions._power_sgd_hook,
            ),
        ),
    ),
    Patch(
        "bf16_hooks",
        "DDP allows its bfloat16 hooks only with NCCL or XCCL.",
        (Target((f"{_DDP}._check_comm_hook",), "self, hook", _ddp._check_comm_hook),),
    ),
    Patch(
        "ddp_device",
        "Beside a GPU, DDP takes a device with no index for the one that is current on CUDA.",
        (
            Target(
                (f"{_DDP}.__init__",),
                "self, module, device_ids, output_device, ...",
                _cuda_assumptions._initialize_ddp,
            ),
        ),
    ),
    Patch(
        "new_subgroups",
        "Stock's default size is the number of CUDA devices.",
        (
            Target(
                _distributed("new_subgroups"),
                "group_size, group, ...",
                _cuda_assumptions._new_subgroups,
            ),
        ),
    ),
    Patch(
        "split_group",
        "After a new_group that left some out, stock's ranks give a split different names and "
        "never meet. In torch 2.11 it splits only a group's CUDA backend.",
        (
            Target(
                (*_distributed("split_group"), "torch.distributed.device_mesh:split_group"),
                "parent_pg, ...",
                _process_groups._split_group,
                bypasses_original=True,
            ),
        ),
    ),
    Patch(
        "checkpoint_writer",
        "Beside a GPU, stock brings only CUDA's tensors to the CPU, and fails on the others.",
        (
            Target(
                ("torch.distributed.checkpoint.filesystem:_write_files_from_queue",),
                "create_stream, file_queue, result_queue, planner, transforms, "
                "inflight_threshhold, ...",
                _cuda_assumptions._write_files,
            ),
        ),
    ),
    Patch(
        "checkpoint_stager",
        "Stock's stager copies on a stream of its own without waiting for the caller's, and so "
        "saves stale values.",
        (
            Target(
                ("torch.distributed.checkpoint.staging:DefaultStager.stage",),
                "self, state_dict, kwargs",
                _fixes._stage,
            ),
        ),
    ),
    Patch(
        "dtensor_random",
        "Stock lets uneven shards share random numbers, and gives all offloaded shards the same.",
        (
            Target(
                ("torch.distributed.tensor._random:OffsetBasedRNGTracker._distribute_region",),
                "self, spec, generator",
                _dtensor_random._distribute_region,
            ),
            Target(
                ("torch.distributed.tensor._random:OffsetBasedRNGTracker._compute_rng_offsets",),
                "self, spec",
                _dtensor_random._compute_rng_offsets,
                optional=True,
            ),
        ),
    ),
    Patch(
        "linear_cross_entropy",
        "Stock adds up its chunks in 16 bits on any device that it does not know.",
        (
            Target(
                (
                    "torch.nn.modules.linear_cross_entropy_options:LinearCrossEntropyOptions._adjust",
                ),
                "self, num_batches, in_features, num_classes, dtype, device, ...",
                _fixes._adjust_loss_options,
            ),
        ),
        since="2.13",
    ),
    Patch(
        "attention_fast_path",
        "In eval mode, torch.nn's attention layers heed only CUDA's autocast.",
        (
            Target(
                ("torch.backends.mha:get_fastpath_enabled",),
                "...",
                _fixes._fast_path_switch,
                substitutes=True,
            ),
        ),
    ),
    Patch(
        "verify_params_across_processes",
        "Differing DDP models raise on every rank, naming the ranks, the parameter and the shapes.",
        (
            Target(
                (
                    "torch._C._distributed_c10d:_verify_params_across_processes",
                    "torch.distributed:_verify_params_across_processes",
                ),
                "process_group, params, logger",
                _ddp._verify_params_across_processes,
            ),
        ),
    ),
    Patch(
        "compile",
        "Inductor has no backend for a plugin's device, and no way to do without one.",
        (
            Target(
                ("torch._inductor.compile_fx:compile_fx",),
                "model_, example_inputs_, inner_compile, config_patches, ...",
                _compile._compile_fx,
            ),
            Target(("torch._inductor.ir:is_cpu",), "x", _compile._is_cpu),
            Target(("torch._inductor.lowering:is_gpu",), "device", _compile._outranks_the_cpu),
            Target(
                ("torch._inductor.lowering:get_constant_value",), "x", _compile._constant_divisor
            ),
        ),
    ),
    Patch(
        "compile_device",
        "Dynamo can be told of a device only once it is imported, which Tenon leaves to you.",
        (
            Target(
                ("torch._dynamo.device_interface:init_device_reg",),
                "...",
                _compile._register_devices,
            ),
        ),
    ),
    Patch(
        "compile_layouts",
        "Tracing expects CUDA's result layouts of an unknown device, and Tenon's are the CPU's.",
        (
            Target(
                ("torch._meta_registrations:device_hint",), "tensor, ...", _compile._device_hint
            ),
            Target(("torch._C:_select_conv_backend",), "...", _compile._as_on_cpu),
            Target(("torch._C:_conv_determine_backend_memory_format",), "...", _compile._as_on_cpu),
        ),
    ),
    Patch(
        "compile_attention",
        "Inductor drops an attention bias of zeros, which changes the shape of Tenon's logsumexp.",
        (
            Target(
                (
                    "torch._inductor.fx_passes.joint_graph:_remove_zero_bias_from_efficient_attention",
                ),
                "gm, uniform_values",
                _compile._remove_zero_bias,
                optional=True,
            ),
        ),
        since="2.14",
    ),
    Patch(
        "compile_checkpoint",
        "A compiled graph cannot replay a plugin's random numbers for activation checkpointing.",
        (
            Target(
                ("torch._prims.rng_prims:run_and_save_rng_state.__class__.__call__",),
                "self, op, args, kwargs",
                _compile._run_and_save_rng_state,
            ),
            Target(
                ("torch._prims.rng_prims:run_with_rng_state.__class__.__call__",),
                "self, rng_state, op, args, kwargs",
                _compile._run_with_rng_state,
            ),
        ),
    ),
    Patch(
        "init_rpc",
        "Once a backend is registered stock refuses its own, and it cannot infer Tenon's from the "
        "options.",
        (
            Target(("torch.distributed.rpc:init_rpc",), "name, backend, ...", _rpc._init_rpc),
            Target(
                ("torch.distributed.rpc:_init_rpc_backend",),
                "backend, store, name, rank, world_size, rpc_backend_options",
                _rpc._init_rpc_backend,
            ),
        ),
    ),
)
