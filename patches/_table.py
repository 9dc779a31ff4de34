"""The one table of patches. Nothing else in Tenon assigns to another package's attributes."""

from torch_tenon.amp import _optimizers, _scalers
from torch_tenon.amp._scalers import _ShardedGradScaler
from torch_tenon.distributed import _overrides

from . import (
    _accelerate,
    _compiler,
    _cuda_table,
    _rpc_backends,
    _safetensors,
    _stock_faults,
    _transformers,
)
from ._patch import Patch, Target
from ._stand_ins import as_property

_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"
_C10D = "torch.distributed.distributed_c10d"


def _distributed(function: str) -> tuple[str, ...]:
    return f"{_C10D}:{function}", f"torch.distributed:{function}"


TABLE = (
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
                _optimizers._fused_sgd,
            ),
        ),
    ),
    Patch(
        "init_process_group",
        "With no backend named, stock creates Tenon's but marks Gloo as the group's default, and "
        "DDP then fails.",
        (
            Target(
                (f"{_C10D}:_new_process_group_helper",),
                "group_size, group_rank, global_ranks_in_group, backend, ...",
                _stock_faults._new_process_group,
            ),
        ),
    ),
    Patch(
        "barrier",
        "Once a plugin is loaded, stock's barrier with device_ids fails on a Gloo group.",
        (
            Target(
                _distributed("barrier"), "group, async_op, device_ids, ...", _stock_faults._barrier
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
                _stock_faults._dlpack_device,
                bypasses_original=True,
            ),
            Target(("torch:Tensor.__dlpack__",), "self, ...", _stock_faults._export_dlpack),
            Target(
                ("torch.utils.dlpack:to_dlpack", "torch:to_dlpack"),
                "tensor",
                _stock_faults._export_dlpack,
            ),
        ),
    ),
    Patch(
        "byteswap",
        "Stock swaps a storage's bytes through its pointer, which is wrong behind queued work and "
        "crashes on memory that the host cannot address.",
        (Target(("torch.storage:_StorageBase.byteswap",), "self, dtype", _stock_faults._byteswap),),
    ),
    Patch(
        "gather",
        "Ranks may send different shapes, and a slot of the wrong shape raises on every rank.",
        (
            Target(
                _distributed("gather"),
                "tensor, gather_list, dst, group, async_op, group_dst",
                _overrides._gather,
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
                _overrides._gather_object,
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
                _overrides._batch_isend_irecv,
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
                _overrides._create_process_group_wrapper,
            ),
        ),
    ),
    Patch(
        "power_sgd",
        "Stock frees tensors that its callbacks' streams have yet to read, and waits for those "
        "only on CUDA.",
        (
            Target(
                ("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook:powerSGD_hook",),
                "state, bucket",
                _stock_faults._power_sgd_hook,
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
                _overrides._verify_params_across_processes,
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
                _compiler._compile_fx,
            ),
            Target(("torch._inductor.ir:is_cpu",), "x", _compiler._is_cpu),
            Target(("torch._inductor.lowering:is_gpu",), "device", _compiler._outranks_the_cpu),
            Target(
                ("torch._inductor.lowering:get_constant_value",), "x", _compiler._constant_divisor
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
                _compiler._register_devices,
            ),
        ),
    ),
    Patch(
        "compile_layouts",
        "Tracing expects CUDA's result layouts of an unknown device, and Tenon's are the CPU's.",
        (
            Target(
                ("torch._meta_registrations:device_hint",), "tensor, ...", _compiler._device_hint
            ),
            Target(("torch._C:_select_conv_backend",), "...", _compiler._as_on_cpu),
            Target(
                ("torch._C:_conv_determine_backend_memory_format",), "...", _compiler._as_on_cpu
            ),
        ),
    ),
    Patch(
        "compile_checkpoint",
        "A compiled graph cannot replay a plugin's random numbers for activation checkpointing.",
        (
            Target(
                ("torch._prims.rng_prims:run_and_save_rng_state.__class__.__call__",),
                "self, op, args, kwargs",
                _compiler._run_and_save_rng_state,
            ),
            Target(
                ("torch._prims.rng_prims:run_with_rng_state.__class__.__call__",),
                "self, rng_state, op, args, kwargs",
                _compiler._run_with_rng_state,
            ),
        ),
    ),
    Patch(
        "init_rpc",
        "Once a backend is registered stock refuses its own, and it cannot infer Tenon's from the "
        "options.",
        (
            Target(
                ("torch.distributed.rpc:init_rpc",), "name, backend, ...", _rpc_backends._init_rpc
            ),
            Target(
                ("torch.distributed.rpc:_init_rpc_backend",),
                "backend, store, name, rank, world_size, rpc_backend_options",
                _rpc_backends._init_rpc_backend,
            ),
        ),
    ),
    Patch(
        "accelerate",
        "Accelerate's devices are a fixed list. Without this it picks the CPU, and its ranks train "
        "separate models.",
        (
            Target(
                ("accelerate:PartialState._prepare_backend",),
                "self, cpu, ...",
                _accelerate._prepare_backend,
            ),
            Target(("accelerate:PartialState.set_device",), "self", _accelerate._set_device),
            Target(
                ("accelerate:PartialState.default_device",),
                "...",
                as_property(_accelerate._default_device),
                substitutes=True,
            ),
            Target(
                ("accelerate:state.AcceleratorState.mixed_precision",),
                "...",
                as_property(_accelerate._mixed_precision),
                substitutes=True,
            ),
            Target(
                ("accelerate:FullyShardedDataParallelPlugin.__post_init__",),
                "self",
                _accelerate._configure_fsdp,
            ),
        ),
    ),
    Patch(
        "accelerator",
        "Accelerator takes float16 and saves the device's RNG state. It raises where a patch does "
        "not fit, or ranks would train apart.",
        (Target(("accelerate:Accelerator.__init__",), "self, ...", _accelerate._initialize),),
    ),
    Patch(
        "accelerate_memory",
        "Accelerate counts and frees only the memory of devices that it knows, so "
        'device_map="auto" would choose the CPU.',
        (
            Target(
                (
                    "accelerate:utils.modeling.get_max_memory",
                    "accelerate.utils:get_max_memory",
                    "transformers.integrations.accelerate:accelerate_max_memory",
                ),
                "max_memory",
                _accelerate._max_memory,
                optional=True,
            ),
            Target(
                (
                    "accelerate.utils.memory:clear_device_cache",
                    "accelerate.utils.modeling:clear_device_cache",
                    "accelerate.hooks:clear_device_cache",
                    "transformers.trainer:clear_device_cache",
                ),
                "...",
                _accelerate._clear_device_cache,
                optional=True,
            ),
        ),
    ),
    Patch(
        "training_arguments",
        "On one rank the Trainer would move the model to the CPU, and it would refuse bfloat16.",
        (
            Target(
                ("transformers.training_args:TrainingArguments._setup_devices.func",),
                "self",
                _transformers._setup_devices,
            ),
            Target(
                ("transformers.training_args:is_torch_bf16_gpu_available",),
                "...",
                _transformers._has_bfloat16,
            ),
        ),
    ),
    Patch(
        "trainer",
        "Checkpoints hold the device's RNG state, so that a resumed run repeats its dropout.",
        (
            Target(
                ("transformers.trainer:Trainer._save_rng_state",),
                "self, output_dir",
                _transformers._save_rng_state,
            ),
            Target(
                ("transformers.trainer:Trainer._load_rng_state",),
                "self, checkpoint",
                _transformers._load_rng_state,
            ),
        ),
    ),
    Patch(
        "device_map",
        'As with "cuda", device_map="tenon" means the device of the local rank.',
        (
            Target(
                (
                    "transformers.integrations.accelerate:check_and_set_device_map",
                    "transformers.modeling_utils:check_and_set_device_map",
                ),
                "device_map",
                _transformers._choose_device_map,
                optional=True,
            ),
        ),
    ),
    Patch(
        "pipeline",
        "A pipeline with no device, or with an index, would run on the CPU.",
        (
            Target(
                ("transformers.pipelines.base:Pipeline.__init__",),
                "self, model, ...",
                _transformers._initialize_pipeline,
            ),
        ),
    ),
    Patch(
        "safetensors",
        "Its parser of device names refuses Tenon's.",
        (
            Target(
                (
                    "safetensors:safe_open",
                    "safetensors.torch:safe_open",
                    "accelerate.utils.modeling:safe_open",
                    "accelerate.utils.offload:safe_open",
                ),
                "...",
                _safetensors._safe_open,
                substitutes=True,
                optional=True,
            ),
        ),
    ),
    *_cuda_table.ROWS,
)
