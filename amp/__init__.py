"""`torch.tenon.amp`: the names of `torch.amp`, with the device filled in."""

from collections.abc import Callable
from typing import Any

import torch

from torch_tenon._name import DEVICE

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


class autocast(torch.autocast):
    """`torch.autocast("tenon", ...)`."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__(DEVICE, dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler("tenon", ...)`."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__(
            DEVICE, init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None
) -> Any:
    """Decorates an autograd Function's `forward`, as `torch.amp.custom_fwd` does."""
    return torch.amp.custom_fwd(fwd, device_type=DEVICE, cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    """Makes an autograd Function's `backward` run with the autocast state of its `forward`."""
    return torch.amp.custom_bwd(bwd, device_type=DEVICE)
