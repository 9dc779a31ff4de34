"""The table's rows for DeepSpeed."""

from .._patch import Patch, Setting, Target
from . import _choice

ROWS = (
    Patch(
        "deepspeed",
        "DeepSpeed's accelerators are a fixed list, and it would choose the CPU. The patch sets "
        "Tenon's as DeepSpeed is imported, unless `DS_ACCELERATOR` names another.",
        (
            Target(
                ("deepspeed.accelerator.real_accelerator:get_accelerator",),
                "...",
                _choice._get_accelerator,
            ),
            Target(
                ("deepspeed.accelerator.real_accelerator:is_current_accelerator_supported",),
                "...",
                _choice._is_supported,
                optional=True,
            ),
        ),
    ),
    Patch(
        "deepspeed_builders",
        "Some code imports an operator's builder without asking the accelerator, and would get "
        "kernels for CUDA or the CPU. The patch gives it Tenon's operator or an error, and keeps "
        "the device's tensors from operators that work on the host.",
        (Target(("deepspeed.ops.op_builder.builder:OpBuilder.load",), "self, ...", _choice._load),),
    ),
    Patch(
        "deepspeed_engine",
        "If DeepSpeed was imported before Tenon, or the patch `deepspeed` does not fit, a job "
        "would run on the CPU. This patch raises instead, and says why if the driver is unusable.",
        (
            Target(
                (
                    "deepspeed:DeepSpeedEngine.__init__",
                    "deepspeed:InferenceEngine.__init__",
                    "deepspeed:comm.TorchBackend.__init__",
                ),
                "...",
                _choice._require_device,
                optional=True,
            ),
        ),
    ),
    Patch(
        "cuda_deepspeed",
        "For a CUDA script, `DS_ACCELERATOR=cuda` chooses Tenon's accelerator.",
        setting=Setting(
            "DS_ACCELERATOR",
            lambda: _choice.NAMES.add("cuda"),
            lambda: _choice.NAMES.discard("cuda"),
        ),
        group="cuda_scripts",
    ),
)
