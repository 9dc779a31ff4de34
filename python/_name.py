"""The device's name in this process. C++ asks torch for it."""

import keyword
import os
import re

DEFAULT = "tenon"
DEVICE = os.environ.get("TENON_DEVICE_NAME") or DEFAULT
# What the program imports to get this device. torch_tenon_vendor sets the variable.
PACKAGE = os.environ.get("_TENON_PACKAGE") or "torch_tenon"
# Ends the advice to import it earlier. Autoloading would come before a vendor's package.
OR_AUTOLOAD = ", or set TENON_DRIVER" if PACKAGE == "torch_tenon" else ""

# torch's own types of device, and backends of torch.distributed.
_TAKEN = re.compile(
    "ipu|xpu|mkldnn|opengl|opencl|ideep|hip|ve|fpga|maia|xla|lazy|vulkan|mps|meta|hpu|mtia|"
    "privateuseone|gloo|mpi|ucc|xccl|fake|undefined"
)


def flaw_of(name: str) -> str:
    """Why it cannot name a device, if it cannot. It needs no torch."""
    # torch.device would take underscores too, but init_device_mesh would not.
    if not re.fullmatch("[a-z]+", name) or keyword.iskeyword(name):
        return "torch takes only lower-case letters, and no Python keyword"
    if _TAKEN.fullmatch(name):
        return "torch already uses that name"
    if part := re.search("cpu|cuda|nccl|mps|xpu|hpu", name):
        return f"torch and its libraries would find {part[0]!r} in it, and take it for that"
    return ""
