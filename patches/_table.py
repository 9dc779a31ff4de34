"""The one table of patches. Nothing else in Tenon assigns to another package's attributes."""

from torch_tenon.amp import _scalers
from torch_tenon.amp._scalers import _ShardedGradScaler

from . import _stock_faults
from ._patch import Patch, Target

_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"
_C10D = "torch.distributed.distributed_c10d"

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
)
