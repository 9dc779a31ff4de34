"""The `"tenon"` backend of `torch.distributed`. Importing `torch_tenon` registers it."""

from ._backend import ProcessGroupTenon, is_tenon_available, recent_collectives, transport
from ._recovery import reinit_process_group

__all__ = [
    "ProcessGroupTenon",
    "is_tenon_available",
    "recent_collectives",
    "reinit_process_group",
    "transport",
]
