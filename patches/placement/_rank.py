"""Puts this process in its place, and takes it and its children out again."""

import contextlib
import json
import os
import threading
from collections.abc import Set

import torch

from . import _choices
from ._machine import has_memory_policy, read_machine
from ._plan import Place, plan

# A rank's children inherit torchrun's variables. This one tells them from the rank, and holds
# its pid, its mask, and the mask that it had before.
_PLACED = "_TENON_PLACED"


def _move_threads(old: Set[int], new: Set[int]) -> None:
    """Each thread has its own mask. One that is not `old` is somebody's choice, and stays."""
    for thread in map(int, os.listdir("/proc/self/task")):
        # The thread may have ended, and a sandbox may forbid the call.
        with contextlib.suppress(OSError):
            if os.sched_getaffinity(thread) == old:
                os.sched_setaffinity(thread, new)


def why_inapplicable() -> str:
    """It also frees a program that a rank has started, such as a spawned worker, from its mask."""
    if _PLACED in os.environ:
        pid, bound, free = json.loads(os.environ[_PLACED])
        _move_threads(set(bound), set(free))
        if pid != os.getpid():
            return "to a process that a rank has started"
    return _choices.why_left_to_user() if _choices.local_rank() else "outside torchrun"


class Placement:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._thread = threading.current_thread()
        self._places: tuple[Place, Place] | None = None
        """As torchrun left this rank, and as planned."""
        self._on = False

    def _decide(self) -> tuple[Place, Place]:
        rank, ranks = _choices.local_rank() or (0, 1)
        before = Place(torch.get_num_threads(), frozenset(os.sched_getaffinity(0)))
        place = plan(read_machine(before.cpus), ranks, _choices.chosen_threads(ranks))[rank]
        if has_memory_policy():
            place = Place(place.threads, before.cpus)
        os.environ[_PLACED] = json.dumps([self._pid, sorted(place.cpus), sorted(before.cpus)])
        # A child would otherwise hang in GNU's OpenMP, waiting for threads that it does not have.
        os.register_at_fork(after_in_child=self.turn_off)
        return before, place

    def _move(self, old: Place, new: Place) -> None:
        if new.threads != old.threads == torch.get_num_threads():
            torch.set_num_threads(new.threads)
        if old.cpus != new.cpus:
            # LLVM's OpenMP gives a new thread the mask that it found as it started, so its
            # threads must exist before they can be moved. GNU's inherit their maker's.
            if self._on and hasattr(_choices.OPENMP, "kmp_get_affinity"):
                torch.ones(1 << 16, device="cpu")
            _move_threads(old.cpus, new.cpus)

    def turn_on(self) -> None:
        if os.getpid() == self._pid:
            self._places = self._places or self._decide()
            self._on, self._thread = True, threading.current_thread()
            self._move(*self._places)

    def turn_off(self) -> None:
        if self._on and self._places:
            self._on = False
            self._move(*reversed(self._places))

    def why_not_now(self) -> str:
        """OpenMP keeps the number of threads for each thread."""
        elsewhere = self._thread is not threading.current_thread() and self._thread.is_alive()
        return f"only the thread {self._thread.name} can undo it" if elsewhere else ""

    def describe(self) -> str:
        if not self._on:
            return ""
        cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        return f"threads: {torch.get_num_threads()}, CPUs: {cpus}"
