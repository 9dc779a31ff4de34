"""What DeepSpeed gets when it asks for one of its compiled operators.

Its own builders are offered only for what needs none of the device's memory. The others would take
a device's address for the host's, as its FusedAdam for the CPU does.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.ops.op_builder.builder import OpBuilder
from torch.utils._pytree import tree_leaves

from torch_tenon._name import DEVICE

from . import _optimizers

# Each with DeepSpeed's name for the operator, and what takes the place of its compiled module.
_REPLACED = {
    "CPUAdagradBuilder": ("cpu_adagrad", _optimizers.HostAdagrad()),
    "CPUAdamBuilder": ("cpu_adam", _optimizers.HostAdam()),
    "CPULionBuilder": ("cpu_lion", _optimizers.HostLion()),
    "FusedAdamBuilder": ("fused_adam", _optimizers.Fused()),
    "FusedLambBuilder": ("fused_lamb", _optimizers.Fused()),
    "FusedLionBuilder": ("fused_lion", _optimizers.Fused()),
}
_ON_HOST = ("AsyncIOBuilder", "PinMemoryBuilder", "ReflowCPUAdamBuilder", "ReflowCPULionBuilder")
# Base classes, and collectives for which DeepSpeed uses the process group if it gets no builder.
_ABSENT = ("OpBuilder", "NotImplementedBuilder", "CommBuilder", "CustomCollectiveBuilder")


class _Builder(OpBuilder):  # type: ignore[misc]
    NAME: str
    module: Any = None

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name or self.NAME)

    def absolute_name(self) -> str:
        return _optimizers.__name__

    def sources(self) -> list[str]:
        return []

    def is_compatible(self, verbose: bool = False) -> bool:
        return self.module is not None

    def load(self, verbose: bool = False) -> Any:
        if self.module is None:
            raise NotImplementedError(
                f"DeepSpeed's {type(self).__name__} makes kernels for other devices, and the "
                f"{DEVICE} device has none in their place. Turn off the feature that uses them."
            )
        return self.module

    jit_load = load


class _HostOnly:
    """Keeps the device's tensors from a compiled module, and from the handles that it makes.

    Asynchronous I/O would follow their addresses, or end a read without filling them.
    """

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_target"), name)
        if not callable(value):
            return value

        def call(*args: Any, **kwargs: Any) -> Any:
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, torch.Tensor) and not each.is_cpu:
                    raise NotImplementedError(
                        f"DeepSpeed's {name} works on the host's memory, but got a tensor on "
                        f"{each.device}. Pass one on the CPU, and copy it."
                    )
            result = value(*args, **kwargs)
            return _HostOnly(result) if inspect.isclass(value) else result

        return call


def _builder_class(name: str) -> type:
    operator, module = _REPLACED.get(name, (name.removesuffix("Builder"), None))
    return type(name, (_Builder,), {"NAME": operator, "module": module})


@functools.cache
def builder_named(name: str) -> Any:
    if name.endswith(_ABSENT):
        return None
    if name in _ON_HOST:
        from deepspeed.ops.op_builder import cpu

        return getattr(cpu, name)
    return _builder_class(name)


def load_for(name: str, build: Callable[[], Any]) -> Any:
    """What one of DeepSpeed's own builders loads. `build` would compile its sources."""
    return _HostOnly(build()) if name in _ON_HOST else _builder_class(name)().load()
