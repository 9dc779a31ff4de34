"""Replacements that add the device to Accelerate, which then treats it as it treats CUDA.

Accelerate is imported inside the functions: they run only once the program has imported it.
"""

import contextvars
import os
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist

from torch_tenon import _device
from torch_tenon._C import device as _native
from torch_tenon._name import DEVICE, PACKAGE

from .._patch import Stock
from .._registry import REGISTRY
from . import _rng_files

# Training is wrong, and says nothing, without any one of these.
_NEEDED = ("accelerate", "training_arguments", "trainer")
# As torchrun and the launchers of MPI give it.
_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_constructing = contextvars.ContextVar("constructing", default=False)


def _deepspeed_is_on_cpu() -> bool:
    in_use = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    return in_use and os.environ.get("DS_ACCELERATOR") == "cpu"


def _is_wanted(cpu: bool) -> bool:
    named = os.environ.get("ACCELERATE_TORCH_DEVICE", DEVICE)
    return not cpu and named.startswith(DEVICE) and not _deepspeed_is_on_cpu()


def _prepare_backend(stock: Stock, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
    """MULTI_GPU is the kind that gets DDP or FSDP, and only `set_device` takes it for CUDA."""
    from accelerate import DistributedType

    if not _is_wanted(cpu) or int(os.environ.get("LOCAL_RANK", -1)) == -1:
        return stock(self, cpu, *args, **kwargs)
    # With no usable driver, this tells the ranks why.
    _device.init()
    return DEVICE, DistributedType.MULTI_GPU


def _set_device(stock: Stock, self: Any) -> None:
    if self.backend == DEVICE and self.device is None:
        self.device = torch.device(DEVICE, self.local_process_index % _device.device_count())
    stock(self)
    if self.device.type == DEVICE:
        _device.set_device(self.device)


def _default_device(stock: Stock, self: Any) -> Any:
    if _deepspeed_is_on_cpu():
        return stock(self)
    if _device.is_available():
        return torch.device(DEVICE, _device.current_device())
    warnings.warn(
        f"Accelerate will not use the {DEVICE} device: {_native.why_no_driver()}",
        RuntimeWarning,
        stacklevel=3,
    )
    return stock(self)


def _mixed_precision(stock: Stock, self: Any) -> Any:
    """Hides float16 from Accelerator's constructor, which has its list of devices inline."""
    precision = stock(self)
    hidden = precision == "fp16" and _constructing.get() and self.device.type == DEVICE
    return "no" if hidden else precision


def _configure_fsdp(stock: Stock, self: Any) -> None:
    try:
        stock(self)
    except RuntimeError as error:
        # Its last step looks for a device on which `sync_module_states` can make parameters.
        if "no available devices" not in str(error) or not _device.is_available():
            raise
    if self.sync_module_states and _device.is_available():
        self.param_init_fn = lambda module: module.to_empty(device=DEVICE, recurse=False)


def _require_patches() -> None:
    for patch in REGISTRY.status():
        if patch.name in _NEEDED and patch.state == "skipped":
            package = patch.targets[0].partition(".")[0]
            raise RuntimeError(
                f"torch_tenon cannot train with {package} {sys.modules[package].__version__}, "
                f"which its patch {patch.name!r} does not fit: {patch.detail}. Install accelerate "
                "1.13 and transformers 5.17, or train on the CPU with Accelerator(cpu=True) or "
                "use_cpu=True."
            )


def _require_all_ranks(accelerator: Any) -> None:
    launched = max(int(os.environ.get(name) or 1) for name in _WORLD_SIZES)
    ranks = dist.get_world_size() if dist.is_initialized() else launched
    if ranks > 1 and accelerator.num_processes == 1:
        raise RuntimeError(
            f"This job has {ranks} ranks, but Accelerate counts one process, on "
            f"{accelerator.device}: each rank would train a model of its own. Start it with "
            "torchrun or set LOCAL_RANK, leave ACCELERATE_TORCH_DEVICE unset, and keep "
            "torch_tenon's patch 'accelerate' on."
        )


def _require_one_device(accelerator: Any) -> None:
    """Accelerate places the batches, and DeepSpeed the model."""
    from deepspeed.accelerator import get_accelerator

    kinds = accelerator.device.type, get_accelerator().device_name()
    if kinds.count(DEVICE) == 1:
        raise RuntimeError(
            f"Accelerate has chosen {kinds[0]}, but DeepSpeed {kinds[1]}. For the {DEVICE} device, "
            f"import {PACKAGE} first, and leave DS_ACCELERATOR and ACCELERATE_TORCH_DEVICE unset. "
            "For the CPU, set DS_ACCELERATOR=cpu."
        )


def _make_scaler(accelerator: Any) -> torch.amp.GradScaler:
    options = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
    # FSDP2's gradients are DTensors, for which the plain scaler makes the ranks agree.
    if accelerator.distributed_type != "FSDP" or getattr(accelerator, "is_fsdp2", False):
        return torch.amp.GradScaler(DEVICE, **options)
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    return ShardedGradScaler(DEVICE, **options)


def _save_rng_state(models: Any, weights: Any, folder: str) -> None:
    from accelerate import PartialState

    _rng_files.save(folder, PartialState().process_index)


def _load_rng_state(models: Any, folder: str) -> None:
    from accelerate import PartialState

    _rng_files.load(folder, PartialState().process_index)


def _initialize(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    """The checks use little but Accelerator's public face, so they hold where the rest misfits."""
    token = _constructing.set(True)
    try:
        stock(self, *args, **kwargs)
    finally:
        _constructing.reset(token)
    if getattr(self.state, "_cpu", False):
        return
    if _is_wanted(cpu=False) and _device.is_available():
        _require_patches()
    _require_all_ranks(self)
    if self.distributed_type == "DEEPSPEED":
        _require_one_device(self)
    if self.device.type != DEVICE:
        return
    scales_by_itself = self.distributed_type in ("DEEPSPEED", "MEGATRON_LM")
    if self.mixed_precision == "fp16" and not scales_by_itself:
        self.native_amp, self.scaler = True, _make_scaler(self)
        # This makes the scale. Loading FSDP2's optimizer takes a step before any loss is scaled.
        self.scaler.scale(torch.zeros((), device=self.device))
    self.register_save_state_pre_hook(_save_rng_state)
    self.register_load_state_pre_hook(_load_rng_state)


def _max_memory(stock: Stock, max_memory: dict[Any, Any] | None = None) -> Any:
    from accelerate.utils import convert_file_size_to_int

    if not _device.is_available():
        return stock(max_memory)
    if max_memory is None:
        if _device.get_device_properties().host_addressable:
            # The devices and the CPU share one memory, which must be counted once.
            return {_device.current_device(): _device.mem_get_info()[0]}
        free = {index: _device.mem_get_info(index)[0] for index in range(_device.device_count())}
        return free | {"cpu": stock(None)["cpu"]}
    for key, size in max_memory.items():
        # In place, as stock does: Transformers reads the numbers from its own dictionary.
        max_memory[key] = convert_file_size_to_int(size) if isinstance(size, str) else size
    indices = sorted(key for key in max_memory if isinstance(key, int))
    devices = {_device._utils._get_device_index(index): max_memory[index] for index in indices}
    return devices | stock({key: size for key, size in max_memory.items() if key not in devices})


def _clear_device_cache(stock: Stock, *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    _device.empty_cache()
