"""Tells what the user has chosen from what torchrun has filled in."""

import ctypes
import functools
import os
import threading
from pathlib import Path

import torch

# Each of these has OpenMP's runtime place the threads itself.
_PLACING = (
    "OMP_PLACES",
    "OMP_PROC_BIND",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
    "KMP_HW_SUBSET",
    "KMP_PLACE_THREADS",
)
_COUNT = "OMP_NUM_THREADS"
_OTHER_COUNTS = ("MKL_NUM_THREADS", "OMP_THREAD_LIMIT")
_FROM_TORCHRUN = "TORCHELASTIC_RUN_ID"

OPENMP = ctypes.CDLL(torch._C.__file__)
"""torch's runtime: a library's handle also finds the symbols of the libraries that it needs."""


def local_rank() -> tuple[int, int] | None:
    """This rank's share, and the number on its machine, if torchrun started it.

    A machine's ranks are consecutive. `LOCAL_RANK` is 0 on all with `--virtual-local-rank`.
    """
    rank, ranks = (os.environ.get(name, "") for name in ("RANK", "LOCAL_WORLD_SIZE"))
    valid = rank.isdecimal() and ranks.isdecimal() and int(ranks) > 0
    return (int(rank) % int(ranks), int(ranks)) if valid and _FROM_TORCHRUN in os.environ else None


def _first_variables(pid: int) -> set[str]:
    """The names in the environment that a process started with, without those that it has set."""
    entries = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return {os.fsdecode(entry.partition(b"=")[0]) for entry in entries}


def _status(process: int | str) -> list[bytes]:
    """The fields of its `stat` from the third on, which follow its name."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()


@functools.cache
def _torchrun() -> tuple[set[str], set[int]]:
    """The variables and the mask that the user gave torchrun.

    It is not the parent if the rank has a wrapper, such as a shell script.
    """
    pid = os.getppid()
    while _FROM_TORCHRUN in (variables := _first_variables(pid)):
        pid = int(_status(pid)[1])
    return variables, os.sched_getaffinity(pid)


def why_left_to_user() -> str:
    """If this rank must not be placed, the words that follow "inapplicable"."""
    for name in _PLACING:
        if os.environ.get(name):
            return f"where {name} is set"
    try:
        _, mask = _torchrun()
    except OSError:
        return "where torchrun's process cannot be seen"
    return "" if os.sched_getaffinity(0) == mask else "to a rank with its own affinity mask"


def _was_set_by_the_program(name: str) -> bool:
    """Even to the value that it had: an inherited one lies where the kernel put it."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    start, end = map(int, _status("self")[47:49])
    return name in os.environ and not start <= (getenv(name.encode()) or 0) < end


def _new_threads_follow(count: int) -> bool:
    """Whether torch asks the runtime about a new thread, as it does until `set_num_threads`."""
    found = []

    def probe() -> None:
        OPENMP.omp_set_num_threads(count)  # A torch with MKL goes by this, others by the variable.
        found.append(torch.get_num_threads())

    before = os.environ.get(_COUNT)
    os.environ[_COUNT] = str(count)
    try:
        thread = threading.Thread(target=probe)
        thread.start()
        thread.join()
    finally:
        del os.environ[_COUNT]
        os.environ.update({} if before is None else {_COUNT: before})
    return found == [count]


def chosen_threads(ranks: int) -> int | None:
    """The user's number of threads, if there is one."""
    threads, (given, _) = torch.get_num_threads(), _torchrun()
    chosen = (
        _COUNT in given
        or os.environ.get(_COUNT) not in (None, "1" if ranks > 1 else None)  # As torchrun sets it.
        or _was_set_by_the_program(_COUNT)
        or any(map(os.environ.get, _OTHER_COUNTS))
        or not torch.backends.openmp.is_available()
        or not _new_threads_follow(2 if threads == 1 else 1)
    )
    return threads if chosen else None
