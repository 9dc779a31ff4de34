"""What generated code imports."""

from collections.abc import Callable
from typing import Any

import torch

from torch_tenon._C import compile as _native

PortableKernel = _native.PortableKernel


def launch(device: int, name: str, kernel: Callable[..., None], *arguments: Any) -> None:
    """Runs a kernel on this thread, once the current stream's earlier work is done."""
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            # A copy-on-write tensor is copied when its address is taken, and that is work too.
            argument.data_ptr()
    _native.run_generated(device, name, kernel, arguments)
