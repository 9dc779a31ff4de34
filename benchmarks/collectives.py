"""Collectives on two ranks, beside Gloo's and Open MPI's."""

import argparse
import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.collective_cases import BYTES, NAMES, cases
from benchmarks.report import Row
from benchmarks.sides import WITHOUT_SINGLE_COPY, Setup, Side, race, running
from benchmarks.turns import Work

OVER_GLOO = {"1 KiB": 20, "64 KiB": 10, "1 MiB": 5, "32 MiB": 3}
BESIDE_MPI = ("1 MiB", "32 MiB")

Times = dict[str, dict[str, float]]
"""Seconds a call, by collective and side."""


def job(device: str) -> Work:
    return cases(
        dist.get_rank(),
        lambda count: torch.empty(count, device=device),
        all_reduce=dist.all_reduce,
        all_gather=dist.all_gather_single,
        reduce_scatter=dist.reduce_scatter_single,
    )


@contextlib.contextmanager
def open_mpi(tools: Path, *flags: str) -> Iterator[tuple[Side, list[set[int]]]]:
    """Two live ranks, and the cores that mpiexec has bound each to."""
    launch = ["--allow-run-as-root", "-n", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/mpi")
        listener.listen()
        listener.settimeout(60)
        rank = [str(tools / "bin/python"), "-m", "benchmarks.mpi_side", listener.getsockname()]
        command = [str(tools / "bin/mpiexec"), *launch, *flags, *rank]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as mpiexec:
            try:
                pipes = [Connection(listener.accept()[0].detach()) for _ in range(2)]
                ranks = sorted((*pipe.recv(), pipe) for pipe in pipes)
                for pipe in pipes:
                    pipe.recv()
                yield Side([pipe for _, _, pipe in ranks]), [cores for _, cores, _ in ranks]
                for pipe in pipes:
                    pipe.send(None)
                mpiexec.wait(30)
            finally:
                mpiexec.terminate()


def compare(name: str, times: Times, peer: str, ours: str, target: str = "") -> Row:
    """The worst ratio of the three collectives, and each pair of times."""
    detail = ", ".join(
        f"{collective} {case[peer] * 1e6:,.0f} / {case[ours] * 1e6:,.0f} us"
        for collective, case in times.items()
    )
    worst = min(case[peer] / case[ours] for case in times.values())
    return Row(name, worst, target, detail, charted=(peer, ours) == ("Gloo", "tenon"))


def collectives(options: argparse.Namespace) -> Iterator[Row]:
    """All sides take turns. Each peer is placed as its launcher would, and Tenon as that peer is.

    mpiexec binds each rank to a core. Gloo is not bound, which would slow its helper threads.
    """
    with contextlib.ExitStack() as stack:
        mpi, cores = stack.enter_context(open_mpi(options.tools))
        mpi_copying, _ = stack.enter_context(open_mpi(options.tools, "--mca", "smsc", "^cma"))
        setups = {
            "Gloo": Setup("cpu", job),
            "tenon": Setup("tenon", job),
            "copying": Setup("tenon", job, environment=WITHOUT_SINGLE_COPY),
            "bound": Setup("tenon", job, cores=cores),
            "bound copying": Setup("tenon", job, cores=cores, environment=WITHOUT_SINGLE_COPY),
        }
        sides = {**stack.enter_context(running(setups)), "MPI": mpi, "MPI copying": mpi_copying}
        for label, least in OVER_GLOO.items():
            large = label in BESIDE_MPI
            racing = sides if large else {side: sides[side] for side in ("Gloo", "tenon")}
            calls, rounds = min(100, max(3, (100 << 20) // BYTES[label])), 15 if large else 7
            times = {each: race(racing, f"{each} {label}", rounds, calls) for each in NAMES}
            name = f"Collectives, {label}, against"
            yield compare(f"{name} Gloo", times, "Gloo", "tenon", f">= {least}")
            if large:
                yield compare(f"{name} Gloo, without single copy", times, "Gloo", "copying")
                yield compare(f"{name} Open MPI", times, "MPI", "bound", ">= 1")
                name += " Open MPI, both without single copy"
                yield compare(name, times, "MPI copying", "bound copying")
