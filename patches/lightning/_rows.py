"""The table's rows for Lightning, and for the packages that are its halves under other names."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from torch_tenon._name import DEVICE

from .._patch import Patch, Target
from .._substitutes import as_property
from . import _accelerator, _cuda_names, _tools, _training

_MODULE = "utilities.device_dtype_mixin._DeviceDtypeModuleMixin"


def _target(package: str, path: str, parameters: str, replacement: Callable[..., Any]) -> Target:
    return Target((f"{package}:{path}",), parameters, replacement)


def _substitute(package: str, path: str, make: Callable[..., Any]) -> Target:
    return Target((f"{package}:{path}",), "...", make, substitutes=True)


def _common(package: str, connector: str, registry: str, fsdp_options: str) -> tuple[Target, ...]:
    """What Fabric and the Trainer each have a copy of."""
    target, registry = partial(_target, package), f"accelerators.{registry}"
    return (
        _substitute(
            package, f"{connector}._choose_auto_accelerator", _training._choose_automatically
        ),
        _substitute(package, registry, partial(_accelerator._register, package)),
        target(
            f"{connector}._set_parallel_devices_and_init_accelerator",
            "self",
            partial(_training._make_accelerator, f"{package}:{registry}"),
        ),
        target(f"{connector}._check_and_init_precision", "self", _training._make_precision),
        target("plugins.FSDPPrecision.forward_context", "self", _training._fsdp_autocast),
        target(
            "strategies.FSDPStrategy.setup_environment",
            "self",
            partial(_training._make_mesh, fsdp_options),
        ),
    )


def _common_for_cuda(package: str, connector: str) -> tuple[Target, ...]:
    target = partial(_target, package)
    return (
        target(
            f"{connector}._check_config_and_set_final_flags",
            "self, strategy, accelerator, ...",
            partial(_cuda_names._check_flags, package),
        ),
        target(
            "plugins.MixedPrecision.__init__",
            "self, precision, device, scaler",
            _cuda_names._mixed_precision,
        ),
    )


def _copied(
    names: tuple[str, ...], parameters: str, replacement: Callable[..., Any]
) -> tuple[Target, ...]:
    """A function, and its copies in modules that may be only partly imported."""
    return Target(names[:1], parameters, replacement), Target(
        names[1:], parameters, replacement, optional=True
    )


def _fabric_rows(name: str, fabric: str, trainer: str) -> tuple[Patch, ...]:
    target, connector = partial(_target, fabric), "connector._Connector"

    def rng_names(function: str) -> tuple[str, ...]:
        return (
            f"{fabric}:utilities.seed.{function}",
            f"{fabric}.strategies.launchers.multiprocessing:{function}",
            f"{trainer}.strategies.launchers.multiprocessing:{function}",
            f"{trainer}.utilities.seed:{function}",
        )

    return (
        Patch(
            name,
            'Fabric would choose the CPU for `accelerator="auto"`, and names CUDA in its autocast, '
            "DDP and FSDP. The patch registers an accelerator, which those then use, and has "
            "`isolate_rng` and spawned ranks keep the device's RNG state.",
            (
                target(
                    "accelerators.registry._AcceleratorRegistry.register",
                    "self, name, ...",
                    _accelerator._give_way,
                ),
                *_common(fabric, connector, "ACCELERATOR_REGISTRY", "_fsdp_kwargs"),
                target(f"{connector}._check_strategy_and_fallback", "self", _training._allow_fsdp),
                target(
                    "strategies.DDPStrategy.setup_module", "self, module", _training._wrap_in_ddp
                ),
                *_copied(
                    rng_names("_collect_rng_states"), "include_cuda", _training._collect_rng_states
                ),
                *_copied(rng_names("_set_rng_states"), "rng_state_dict", _training._set_rng_states),
            ),
        ),
        Patch(
            f"{name}_check",
            "`Fabric` raises if a patch that training needs does not fit, where it would otherwise "
            "train on the CPU.",
            (target(f"{connector}.__init__", "...", partial(_training._require_patches, (name,))),),
        ),
        Patch(
            f"{name}_modules",
            "A module's `device` would stay the CPU after `tenon()`, and lack an index after "
            '`to("tenon")`.',
            (
                _substitute(fabric, f"{_MODULE}.device", as_property(_tools._device_of_module)),
                target(f"{_MODULE}.{DEVICE}", "...", _tools._move_module),
            ),
        ),
        Patch(
            f"{name}_run",
            "`fabric run` has a fixed list of accelerators, and would count the CPU's processes.",
            (
                _target(
                    f"{fabric}.cli",
                    "_get_num_processes",
                    "accelerator, devices",
                    _accelerator._count_processes,
                ),
                Target(
                    (f"{fabric}.cli:_run",),
                    "...",
                    _accelerator._offer_choice,
                    substitutes=True,
                    optional=True,
                ),
            ),
        ),
        Patch(
            f"cuda_{name}",
            'In Fabric, "cuda", "gpu", "nccl" and `CUDAAccelerator()` stand for the device, and '
            "Lightning's own count of GPUs counts Tenon's devices.",
            (
                *_common_for_cuda(fabric, connector),
                target(f"{_MODULE}.cuda", "self, device", _cuda_names._move_module),
                *_copied(
                    (
                        f"{fabric}:accelerators.cuda.num_cuda_devices",
                        f"{trainer}.accelerators.cuda:num_cuda_devices",
                    ),
                    "...",
                    _cuda_names._count_devices,
                ),
            ),
            group="cuda_scripts",
        ),
    )


def _trainer_rows(name: str, trainer: str, fabric_name: str) -> tuple[Patch, ...]:
    target = partial(_target, trainer)
    connector = "trainer.connectors.accelerator_connector._AcceleratorConnector"
    return (
        Patch(
            name,
            'The Trainer would choose the CPU for `accelerator="auto"`, names CUDA in its '
            "autocast, DDP and FSDP, and would ignore DDP's communication hooks. The patch "
            "registers an accelerator, which those then use.",
            (
                *_common(trainer, connector, "AcceleratorRegistry", "kwargs"),
                target(
                    "strategies.DDPStrategy._setup_model", "self, model", _training._wrap_in_ddp
                ),
                target(
                    "strategies.DDPStrategy._register_ddp_hooks",
                    "self",
                    _training._register_ddp_hooks,
                ),
            ),
        ),
        Patch(
            f"{name}_check",
            "`Trainer` raises if a patch that training needs does not fit, where it would "
            "otherwise train on the CPU.",
            (
                target(
                    f"{connector}.__init__",
                    "...",
                    partial(_training._require_patches, (name, fabric_name)),
                ),
            ),
        ),
        Patch(
            f"{name}_tools",
            "The batch size finder, `ThroughputMonitor`, `PyTorchProfiler` and the Trainer's first "
            "message would overlook the device. As with CUDA, `load_from_checkpoint` uses the CPU "
            "where there is no device.",
            (
                target(
                    "utilities.memory.is_cuda_out_of_memory", "exception", _tools._is_out_of_memory
                ),
                target(
                    "callbacks.ThroughputMonitor._update",
                    "self, trainer, ...",
                    _tools._measure_throughput,
                ),
                target(
                    "profilers.PyTorchProfiler._default_activities",
                    "self",
                    _tools._profiled_activities,
                ),
                target("trainer.setup._log_device_info", "trainer", _tools._log_devices),
                target(
                    "core.saving._default_map_location", "storage, location", _tools._map_location
                ),
            ),
        ),
        Patch(
            f"cuda_{name}",
            'In the Trainer, "cuda", "gpu", "nccl" and `CUDAAccelerator()` stand for the device, '
            "and a module on it is `on_gpu`.",
            (
                *_common_for_cuda(trainer, connector),
                _substitute(trainer, "LightningModule.on_gpu", as_property(_cuda_names._on_gpu)),
            ),
            group="cuda_scripts",
        ),
    )


_BUNDLED = (
    *_fabric_rows("fabric", "lightning.fabric", "lightning.pytorch"),
    *_trainer_rows("lightning", "lightning.pytorch", "fabric"),
)
_STANDALONE = (
    *_fabric_rows("lightning_fabric", "lightning_fabric", "pytorch_lightning"),
    *_trainer_rows("pytorch_lightning", "pytorch_lightning", "lightning_fabric"),
)

ROWS = (
    *_BUNDLED,
    *(
        dataclasses.replace(
            row, reason=f"It does for `{row.module.partition('.')[0]}` what `{twin.name}` does."
        )
        for row, twin in zip(_STANDALONE, _BUNDLED, strict=True)
    ),
)
