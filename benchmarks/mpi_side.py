"""Open MPI's side of the collective benchmark. It runs under mpiexec, with no torch."""

import json
import statistics
import timeit
from functools import partial

import numpy
from mpi4py import MPI

from benchmarks.sizes import COLLECTIVE_BYTES, ROUNDS, calls_in_a_turn


def main() -> None:
    world, seconds = MPI.COMM_WORLD, {}
    for label, size in COLLECTIVE_BYTES.items():
        whole, gathered, part = (numpy.empty(size // n, numpy.float32) for n in (4, 4, 8))
        whole[:] = gathered[:] = part[:] = 0
        calls = {
            "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, whole),
            "all_gather": partial(world.Allgather, part, gathered),
            "reduce_scatter": partial(world.Reduce_scatter_block, whole, part),
        }
        for name, call in calls.items():
            count = calls_in_a_turn(size)
            turns = timeit.repeat(call, world.Barrier, number=count, repeat=1 + ROUNDS)
            seconds[f"{name} {label}"] = statistics.median(turns[1:]) / count
    if world.rank == 0:
        print(json.dumps(seconds))


if __name__ == "__main__":
    main()
