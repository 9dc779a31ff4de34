"""Open MPI's side of the collective benchmark. It runs under mpiexec, with no torch."""

import mmap
import os
import socket
import sys
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy
from mpi4py import MPI

from benchmarks.collective_cases import cases
from benchmarks.turns import serve

HUGE_PAGE = 2 << 20


def empty(count: int) -> Any:
    """Aligned and on huge pages, as the host driver's memory is. NumPy's own is neither."""
    memory = mmap.mmap(-1, 4 * count + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    padding = -numpy.frombuffer(memory).ctypes.data % HUGE_PAGE
    return numpy.frombuffer(memory, numpy.float32, count, padding)


def main(address: str) -> None:
    world = MPI.COMM_WORLD
    work = cases(
        world.rank,
        empty,
        all_reduce=partial(world.Allreduce, MPI.IN_PLACE),
        all_gather=lambda output, part: world.Allgather(part, output),
        reduce_scatter=lambda output, whole: world.Reduce_scatter_block(whole, output),
    )
    link = socket.socket(socket.AF_UNIX)
    link.connect(address)
    parent = Connection(link.detach())
    parent.send((world.rank, os.sched_getaffinity(0)))
    serve(parent, work, world.Barrier, lambda: None)


if __name__ == "__main__":
    main(*sys.argv[1:])
