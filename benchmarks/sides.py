"""Times the same work on several set-ups, which take turns so that they meet the same noise."""

import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.turns import Work, serve

WITHOUT_SINGLE_COPY = {"TENON_HOST_SINGLE_COPY": "0"}
"""As where the kernel forbids `process_vm_readv`."""

Job = Callable[..., Work]
"""Takes the device and the side's arguments, and returns what can be timed, by name."""


@dataclasses.dataclass
class Setup:
    device: str
    job: Job
    arguments: tuple[Any, ...] = ()
    ranks: int = 2
    threads: int = 1
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    cores: Sequence[set[int]] = ()
    """What to bind each rank to, if anything."""
    prepare: Callable[[int], None] | None = None
    """Called in each rank, with its number, before it joins the others."""


def _serve(setup: Setup, rank: int, store: str, parent: Connection) -> None:
    if setup.cores:
        os.sched_setaffinity(0, setup.cores[rank])
    if setup.prepare:
        setup.prepare(rank)
    torch.set_num_threads(setup.threads)
    if setup.device == "tenon":
        import torch_tenon  # noqa: F401

        torch.accelerator.set_device_index(rank)
    if setup.ranks > 1:
        backend = "gloo" if setup.device == "cpu" else "tenon"
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=setup.ranks)
    work = setup.job(setup.device, *setup.arguments)
    barrier = dist.barrier if setup.ranks > 1 else lambda: None
    serve(parent, work, barrier, torch.get_device_module(setup.device).synchronize)
    if setup.ranks > 1:
        dist.destroy_process_group()


def _replies(pipes: Sequence[Connection]) -> list[Any]:
    """Read as they come, so that a rank's death raises while its peers are still waiting for it."""
    replies: dict[Any, Any] = {}
    while pending := [pipe for pipe in pipes if pipe not in replies]:
        ready = wait(pending)
        replies |= {pipe: pipe.recv() for pipe in pending if pipe in ready}
    return [replies[pipe] for pipe in pipes]


class Side:
    """Live ranks of one set-up, which sleep between their turns."""

    def __init__(self, pipes: list[Connection]) -> None:
        self._pipes = pipes
        self.results: list[Any] = []
        """What rank 0's last call of each turn returned."""
        self.peak_bytes = 0

    def turn(self, name: str, calls: int = 1) -> float:
        """Seconds a call, on the slowest rank."""
        for pipe in self._pipes:
            pipe.send((name, calls))
        replies = _replies(self._pipes)
        _, result, self.peak_bytes = replies[0]
        self.results.append(result)
        return float(max(seconds for seconds, _, _ in replies))


@contextlib.contextmanager
def running(setups: Mapping[str, Setup]) -> Iterator[dict[str, Side]]:
    spawn = multiprocessing.get_context("spawn")
    processes, pipes = [], {name: list[Connection]() for name in setups}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for name, setup in setups.items():
                settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(setup.threads)}
                for rank in range(setup.ranks):
                    ours, theirs = spawn.Pipe()
                    processes.append(
                        spawn.Process(target=_serve, args=(setup, rank, f"{folder}/{name}", theirs))
                    )
                    with mock.patch.dict(os.environ, {**settings, **setup.environment}):
                        processes[-1].start()
                    theirs.close()
                    pipes[name].append(ours)
            every_pipe = [pipe for each in pipes.values() for pipe in each]
            _replies(every_pipe)
            yield {name: Side(each) for name, each in pipes.items()}
            for pipe in every_pipe:
                pipe.send(None)
            for process in processes:
                process.join(30)
        finally:
            for process in processes:
                process.kill()


def race(
    sides: Mapping[str, Side], name: str, rounds: int, calls: int = 1, pause: float = 0
) -> dict[str, float]:
    """Each side's median seconds a call, after a turn to warm up."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(1 + rounds):
        for side, each in sides.items():
            time.sleep(pause)
            times[side].append(each.turn(name, calls))
    return {side: statistics.median(each[1:]) for side, each in times.items()}


def once(sides: Mapping[str, Side], name: str) -> None:
    """A turn for its results, not its time."""
    for side in sides.values():
        side.turn(name)
