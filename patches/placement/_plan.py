"""How many threads each rank gets, and where they run. It reads and changes nothing."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from ._machine import Cpus, Machine

# A rank's other threads inherit its mask. On fewer cores than this they would queue behind its
# kernels, or behind another program, while cores nearby were idle.
_FEWEST_CORES_TO_BIND = 4
# Keeping every rank within one node is worth the loss of up to this part of its threads.
_PRICE_OF_LOCAL_MEMORY = 0.25

_Share = Sequence[Cpus]


@dataclasses.dataclass(frozen=True)
class Place:
    threads: int
    cpus: Cpus


def _split(cores: Sequence[Cpus], ranks: int) -> list[_Share]:
    """Runs of nearly equal length. Ranks share a core only if there are too few."""
    bounds = (len(cores) * rank // ranks for rank in range(ranks + 1))
    return [cores[start : max(end, start + 1)] for start, end in itertools.pairwise(bounds)]


def _shares(nodes: Sequence[Sequence[Cpus]], ranks: int) -> list[_Share]:
    across = _split([core for node in nodes for core in node], ranks)
    if ranks < len(nodes):
        return across
    counts = [0] * len(nodes)
    for _ in range(ranks):
        counts[max(range(len(nodes)), key=lambda n: len(nodes[n]) / (counts[n] + 1))] += 1
    within = [
        share for node, n in zip(nodes, counts, strict=True) if n for share in _split(node, n)
    ]
    loss = 1 - min(map(len, within)) / min(map(len, across))
    return within if loss <= _PRICE_OF_LOCAL_MEMORY else across


def _cpus(cores: Iterable[Cpus]) -> Cpus:
    return frozenset(cpu for core in cores for cpu in core)


def plan(machine: Machine, ranks: int, threads: int | None = None) -> list[Place]:
    """The place of each local rank. `threads` is the user's choice, if there is one.

    All ranks get as many threads: the slowest sets the pace, and a sum's last bits depend on it.
    Linux takes a page from the node of the thread that first touches it, so a mask within one node
    keeps the rank's memory there too.
    """
    shares = _shares(machine.nodes, ranks)
    cores = min(map(len, shares))
    count = threads or max(1, int(min(cores, machine.quota / ranks)))
    # A job that is held to a part of the machine probably shares it, and needs room to move.
    exclusive = threads is None and count == cores >= _FEWEST_CORES_TO_BIND

    def mask(share: _Share) -> Cpus:
        if exclusive:
            return _cpus(share)
        if threads and threads > len(_cpus(share)):
            return _cpus(itertools.chain(*machine.nodes))
        return _cpus(core for node in machine.nodes if set(node) & set(share) for core in node)

    return [Place(count, mask(share)) for share in shares]
