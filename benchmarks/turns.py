"""A rank's part in taking turns. Open MPI's ranks use it too, so it imports no torch."""

import resource
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

Work = Mapping[str, Callable[[], Any]]
"""What can be timed, by name."""


def serve(
    parent: Connection, work: Work, barrier: Callable[[], Any], drain: Callable[[], Any]
) -> None:
    """Times what the parent asks for, and sleeps in between."""
    parent.send(None)
    for name, calls in iter(parent.recv, None):
        barrier()
        call, start = work[name], time.perf_counter()
        for _ in range(calls):
            result = call()
        drain()
        seconds = (time.perf_counter() - start) / calls
        barrier()  # A rank that reported now would wake the parent while its peer still works.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        parent.send((seconds, result, peak))
