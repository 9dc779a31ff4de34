"""The device's name in this process. C++ asks torch for it."""

import keyword
import os
import re

DEFAULT = "tenon"
DEVICE = os.environ.get("TENON_DEVICE_NAME") or DEFAULT

# torch's own types of device, and backends of torch.distributed.
_TAKEN = re.compile(
    "ipu|xpu|mkldnn|opengl|opencl|ideep|hip|ve|fpga|maia|xla|lazy|vulkan|mps|meta|hpu|mtia|"
    "privateuseone|gloo|mpi|ucc|xccl|fake|undefined"
)


def flaw_of(name: str) -> str:
    """Why it cannot name a device, if it cannot. It needs no torch."""
    if not re.fullmatch("[a-z]+(_[a-z]+)*", name) or keyword.iskeyword(name):
        return "torch takes only lower-case letters and inner underscores, and no Python keyword"
    if _TAKEN.fullmatch(name):
        return "torch already uses that name"
    if part := re.search("cpu|cuda|nccl", name):
        return f"torch and its libraries would find {part[0]!r} in it, and take it for that"
    return ""
