"""The collectives that are timed, on the same buffers for torch and for Open MPI."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.turns import Work

NAMES = ("all_reduce", "all_gather", "reduce_scatter")
BYTES = {"1 KiB": 1 << 10, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "32 MiB": 1 << 25}
"""Of the whole float32 buffer."""


def cases(
    rank: int,
    empty: Callable[[int], Any],
    *,
    all_reduce: Callable[[Any], Any],
    all_gather: Callable[[Any, Any], Any],
    reduce_scatter: Callable[[Any, Any], Any],
) -> Work:
    """For two ranks. The all-reduce is in place, and the others take an output and an input."""
    work: dict[str, Callable[[], Any]] = {}
    for label, size in BYTES.items():
        whole, gathered, part = empty(size // 4), empty(size // 4), empty(size // 8)
        whole[:] = rank + 1
        calls = {
            "reduce_scatter": partial(reduce_scatter, part, whole),
            "all_gather": partial(all_gather, gathered, part),
            "all_reduce": partial(all_reduce, whole),
        }
        for name, call in calls.items():
            call()
            work[f"{name} {label}"] = call
        if not all(bool((each == 3).all()) for each in (part, gathered, whole)):
            raise RuntimeError(f"a collective of {label} gave a wrong result")
        whole[:] = 0  # Anything else would double with every sum, until it overflowed.
    return work
