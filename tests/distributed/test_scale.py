"""Very large tensors, and very many collectives."""

import collections
import ctypes
import gc
import os
import random
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.distributed.values import (
    Op,
    all_gather_single,
    dense,
    on_cpu,
    reduce_scatter_single,
    strided,
)
from tests.support import once

pytestmark = once


def past_two_gibibytes(rank, world):
    size = 2**31 + 24
    edges = [0, 2**31 - 1, 2**31, size - 1]
    x = torch.full((size,), rank + 1, dtype=torch.uint8, device="tenon")

    def holds(low, high):
        assert [x[edge].item() for edge in edges] == [low, high, high, high]
        assert all(part.min() == part.max() for part in x.chunk(2))

    dist.all_reduce(x)
    holds(3, 3)
    x.fill_(rank + 5)
    all_gather_single(x, x.chunk(2)[rank])
    holds(5, 6)
    reduce_scatter_single(x.chunk(2)[rank], x)
    all_gather_single(x, x.chunk(2)[rank])
    holds(10, 12)
    x.add_(rank)
    dist.broadcast(x, 1)
    holds(11, 13)
    dist.recv(x.zero_(), 0) if rank else dist.send(x, 1)
    holds(11, 13)


@pytest.mark.sweep
@pytest.mark.timeout(900)
@pytest.mark.parametrize("driver", ["host", "sim1"])
def test_tensors_past_two_gibibytes(driver):
    with ranks.Ranks(2, driver, TENON_STAGING="quiet") as pair:
        pair.run(past_two_gibibytes, timeout=800)


MEMBERS = [[0, 1, 2, 3], [0, 1], [1, 2, 3], [0, 3], [2]]
KINDS = ["sum", "max", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "ring", "barrier"]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.int16]
NOISE = torch.randint(-9, 10, (200_000,), generator=torch.Generator().manual_seed(0))


def start(kind, group, parts, root, place, later):
    """Returns the works, the result and what it should be. Each rank has a row for each."""
    me, size, options = group.rank(), group.size(), {"group": group, "async_op": later}
    x = place(parts[me])
    if kind == "sum":
        return [dist.all_reduce(x, **options)], x, sum(parts)
    if kind == "max":
        return [dist.all_reduce(x, Op.MAX, **options)], x, torch.stack(parts).amax(0)
    if kind == "broadcast":
        return [dist.broadcast(x, group_src=root, **options)], x, parts[root]
    if kind == "barrier":
        return [dist.barrier(**options)], x, parts[me]
    out = place(torch.zeros_like(parts[me]))
    if kind == "all_gather":
        want = torch.stack([part[0] for part in parts])
        return [all_gather_single(out, x[0], **options)], out, want
    if kind == "reduce_scatter":
        return [reduce_scatter_single(out[0], x, **options)], out[0], sum(parts)[me]
    if kind == "all_to_all":
        want = torch.stack([part[me] for part in parts])
        return [dist.all_to_all_single(out, x, **options)], out, want
    send = dist.P2POp(dist.isend, x, group=group, group_peer=(me + 1) % size)
    receive = dist.P2POp(dist.irecv, out, group=group, group_peer=(me - 1) % size)
    return dist.batch_isend_irecv([receive, send]), out, parts[me - 1]


def mixed_calls(rank, groups, dice, count):
    running = collections.deque()

    def finish(leaving):
        while len(running) > leaving:
            note, works, got, want = running.popleft()
            assert all(work.wait() for work in works if work)
            assert torch.equal(got.cpu(), want), note

    for number in range(count):
        index, kind, dtype = dice.randrange(len(groups)), dice.choice(KINDS), dice.choice(DTYPES)
        [width] = dice.choices([0, 1, 37, 1500, 40_000], [2, 20, 50, 27, 1])
        [place] = dice.choices([dense, strided, on_cpu], [85, 12, 3])
        size, later = len(MEMBERS[index]), dice.random() < 0.5
        root, offsets = dice.randrange(size), dice.sample(range(40_000), size)
        if rank in MEMBERS[index]:
            parts = [NOISE[at : at + size * width].view(size, width).to(dtype) for at in offsets]
            note = number, MEMBERS[index], kind, dtype, width, place, later
            running.append((note, *start(kind, groups[index], parts, root, place, later)))
            finish(leaving=4)
    finish(leaving=0)


def usage():
    dist.barrier()
    gc.collect()
    torch.tenon.synchronize()
    torch.tenon.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)  # Or freed blocks that glibc keeps would count.
    # The store's file is open for a moment whenever a watchdog looks at it.
    descriptors = min(time.sleep(0.02) or len(os.listdir("/proc/self/fd")) for _ in range(10))
    pages = Path("/proc/self/statm").read_text().split()
    dist.barrier()  # A peer that went on to destroy a group would close this rank's sockets.
    return {
        "private_mib": (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "device_bytes": torch.tenon.memory_allocated(),
        "descriptors": descriptors,
    }


def soak(rank, world, count, rounds):
    """Each round replaces one of the groups."""
    dice, readings = random.Random(4), []
    groups = [dist.new_group(members) for members in MEMBERS]
    for _ in range(rounds):
        mixed_calls(rank, groups, dice, count // rounds)
        readings.append(usage())
        dist.destroy_process_group(groups[2])
        groups[2] = dist.new_group(MEMBERS[2])
    return readings


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("driver", "count", "rounds"),
    [
        ("host", 2000, 4),
        ("sim3", 1000, 4),
        pytest.param("host", 100_000, 20, marks=pytest.mark.sweep),
        pytest.param("sim3", 20_000, 20, marks=pytest.mark.sweep),
    ],
)
def test_mixed_collectives_over_overlapping_groups_leak_nothing(driver, count, rounds):
    with ranks.Ranks(4, driver, TENON_STAGING="quiet") as four:
        results = four.run(soak, count, rounds, timeout=max(200, count / 30))
    for readings in results:
        warm, last = readings[rounds // 4], readings[-1]
        print(warm, last)
        assert last["descriptors"] == warm["descriptors"]
        assert last["device_bytes"] == warm["device_bytes"]
        assert last["private_mib"] - warm["private_mib"] < 8, readings
