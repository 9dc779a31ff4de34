"""Gives Inductor a backend: the portable one, or its C++ one where the host reaches the memory."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codegen import common
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, SubgraphPythonWrapperCodegen
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.ir import IRNode
from torch._inductor.virtualized import V

from torch_tenon._C import device as _native
from torch_tenon._name import DEVICE
from torch_tenon._version import __version__

from . import _launch, _passes, flex
from .portable import _operators, _scheduling, _target


class _Wrapper(PythonWrapperCodegen):
    """Writes the Python that allocates a graph's buffers and calls its kernels."""

    @staticmethod
    def create(is_subgraph: bool, *subgraph: Any, **options: Any) -> Any:
        return _SubgraphWrapper(*subgraph, **options) if is_subgraph else _Wrapper()

    def write_header(self) -> None:
        super().write_header()
        self.imports.writeline(f"from {_launch.__name__} import launch as tenon_launch")
        self.imports.writeline(f"from {_launch.__name__} import PortableKernel as tenon_kernel")

    def generate(self, is_inference: bool) -> Any:
        if _target.has_compiler():
            _operators.require_all_written()
        return super().generate(is_inference)

    def make_allocation(self, name: str, device: torch.device, *args: Any, **kwargs: Any) -> str:
        line: str = super().make_allocation(name, device, *args, **kwargs)
        # Stock relies on the current device, which it sets only for GPUs.
        return line.replace(f"device='{DEVICE}'", f"device='{device}'")

    def _generate_kernel_call_helper(
        self, kernel_name: str, call_args: Any, *, device: Any = None, **options: Any
    ) -> None:
        device = device or V.graph.get_current_device_or_throw()
        # A kernel that Inductor counts as the CPU's must wait too, if it touches device memory.
        buffers = (V.graph.try_get_buffer(name) for name in call_args if isinstance(name, str))
        places = (each.get_device() for each in buffers if isinstance(each, IRNode))
        device = next((p for p in (device, *places) if p and p.type == DEVICE), device)
        if device.type != DEVICE:
            super()._generate_kernel_call_helper(kernel_name, call_args, device=device, **options)
            return
        arguments = [str(device.index), repr(kernel_name), kernel_name, *call_args]
        self.writeline(self.wrap_kernel_call("tenon_launch", arguments))


class _SubgraphWrapper(SubgraphPythonWrapperCodegen, _Wrapper):
    """For the branches of `cond` and the like."""


class _Overrides(CpuDeviceOpOverrides):
    def synchronize(self) -> str:
        return f"torch.{DEVICE}.synchronize()"


class _Pass(CustomGraphModulePass):
    def __call__(self, gm: torch.fx.GraphModule) -> None:
        for module in gm.modules():
            if isinstance(module, torch.fx.GraphModule):
                flex.rewrite(module.graph)
                _passes.correct(module.graph)
                if _target.has_compiler():
                    _operators.mark(module.graph)

    def uuid(self) -> str:
        """Part of the key of each of Inductor's caches of graphs.

        The code is built for a number of threads, which stock adds only for CPU tensors.
        """
        return f"{_fingerprint()} {torch.get_num_threads()}"


@functools.cache
def _fingerprint() -> str:
    """What a driver has kernels for decides how operators decompose when they are traced."""
    driver = {**_native.driver_info(), "path": None}
    driver["targets"] = [_target.target_of(index) for index in range(_native.device_count())]
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(repr((__version__, driver, sources)).encode()).hexdigest()


@functools.cache
def register() -> None:
    common.register_device_op_overrides(DEVICE, _Overrides())
    scheduling = _scheduling.Scheduling if _target.has_compiler() else CppScheduling
    common.register_backend_for_device(DEVICE, scheduling, _Wrapper, device_custom_pass=_Pass())
