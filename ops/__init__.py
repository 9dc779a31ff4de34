"""How each operator ran: a vendor's list of the kernels to write next."""

import dataclasses
from typing import Literal

from torch_tenon._C import ops as _native


@dataclasses.dataclass(frozen=True)
class OpStats:
    op: str
    route: Literal["driver", "borrowed", "staged"]
    calls: int
    staged_bytes: int
    seconds: float
    """Host time. For a kernel on an asynchronous driver, that is only the time to queue it."""
    portable: bool = False
    """Whether the driver ran Tenon's portable kernels, and not one of its own."""


def op_stats() -> list[OpStats]:
    """A row for each operator and route since the last reset, costliest first."""
    # Programs tell the calls that left the device by `route != "driver"`.
    rows = [
        OpStats(op, route.replace("portable", "driver"), calls, size, seconds, route == "portable")
        for op, route, calls, size, seconds in _native.op_stats()
    ]
    return sorted(rows, key=lambda row: row.seconds, reverse=True)


def reset_op_stats() -> None:
    _native.reset_op_stats()
