"""The `"tenon"` backend of `torch.distributed`. Importing `torch_tenon` registers it."""

from ._backend import (
    ProcessGroupTenon,
    is_tenon_available,
    recent_collectives,
    reinit_process_group,
    transport,
)

__all__ = [
    "ProcessGroupTenon",
    "is_tenon_available",
    "recent_collectives",
    "reinit_process_group",
    "transport",
]
