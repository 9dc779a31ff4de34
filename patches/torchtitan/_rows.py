"""The table's rows for torchtitan."""

from .._patch import Patch, Target
from . import _replacements

_UTILS = "torchtitan.tools.utils"

ROWS = (
    Patch(
        "torchtitan",
        "torchtitan prefers a GPU beside the device, asks that GPU which kernels to use, and "
        "refuses more ranks than devices. With the patch it takes the tenon device, which ranks "
        "may share. It raises if the driver is unusable, or if torchtitan was imported first.",
        (
            Target((f"{_UTILS}:device_type",), "...", _replacements._device_type, substitutes=True),
            Target(
                (f"{_UTILS}:device_module",), "...", _replacements._device_module, substitutes=True
            ),
            Target((f"{_UTILS}:get_local_device",), "...", _replacements._local_device),
            Target(
                (f"{_UTILS}:has_cuda_capability",), "major, minor", _replacements._has_capability
            ),
            Target(
                (f"{_UTILS}:has_rocm_capability",), "major, minor", _replacements._has_capability
            ),
        ),
    ),
    Patch(
        "torchtitan_trainer",
        "If the patch `torchtitan` does not fit, the `Trainer` raises, so that it cannot train on "
        "another device.",
        (Target(("torchtitan.trainer:Trainer.__init__",), "self, ...", _replacements._initialize),),
    ),
    Patch(
        "torchtitan_timeouts",
        "After the first step torchtitan shortens its groups' timeouts. Up to torch 2.13, the "
        "function for that is private and skips Tenon's groups. The patch asks each group itself.",
        (
            Target(
                ("torchtitan.distributed.utils:set_pg_timeouts",),
                "timeout, parallel_dims",
                _replacements._set_timeouts,
            ),
        ),
    ),
    Patch(
        "torchtitan_peak_flops",
        "torchtitan measures the utilization (MFU) of an unknown device against the peak of an "
        "A100, or of an H100 in the same machine. With the patch it reports `nan`.",
        (Target((f"{_UTILS}:get_peak_flops",), "device_name", _replacements._peak_flops),),
    ),
    Patch(
        "torchtitan_profiler",
        "torchtitan's traces would show only the CPU. The patch adds the device.",
        (
            Target(
                ("torchtitan.tools.profiler:Profiler.build_torch_profiler",),
                "self, ...",
                _replacements._build_profiler,
            ),
        ),
    ),
)
