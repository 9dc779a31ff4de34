"""What the tests of faults and of recovery share."""

import re
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed.values import check, strided
from torch_tenon.distributed import reinit_process_group

TRANSPORTS = ["host", "sim1", "sim3"]


def failure_of(action):
    """The message of the exception that `action` raises, then or at the next synchronization."""
    try:
        action()
        torch.tenon.synchronize()
    except RuntimeError as error:
        return str(error)
    return "no exception"


def await_file(path):
    while not path.exists():
        time.sleep(0.01)


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def ones(size=1024):
    return torch.ones(size, device="tenon")


def works(rank, world):
    for x in (ones(), torch.ones(1024)):
        dist.all_reduce(x)
        check(x, torch.full((1024,), float(world)))


def set_timeout(seconds):
    dist.group.WORLD.set_timeout(timedelta(seconds=seconds))


WAITS = {
    "all_reduce": lambda: dist.all_reduce(ones()),
    "work": lambda: dist.all_reduce(ones(), async_op=True).wait(),
    "composed": lambda: dist.all_reduce(strided(torch.ones(9)), async_op=True).wait(),
    "unwaited": lambda: dist.all_reduce(strided(torch.ones(9)), async_op=True),
    "future": lambda: dist.all_reduce(ones(), async_op=True).get_future().wait()[0].cpu(),
    "cpu": lambda: dist.all_reduce(torch.ones(9)),
    "barrier": dist.barrier,
    "recv": lambda: dist.recv(ones(), 1),
}


def recovers(rank, world, rebuild_link=True):
    set_timeout(120)
    reinit_process_group(rebuild_link=rebuild_link)
    works(rank, world)
