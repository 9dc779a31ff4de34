"""The plan, on described machines."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_tenon.patches._placement._machine import Machine
from torch_tenon.patches._placement._plan import Place, plan


def machine(*sizes, hyperthreads=1, quota=math.inf):
    """As Linux numbers them, the second hyperthreads come after all the first."""
    total = sum(sizes)
    cores = (frozenset(range(core, total * hyperthreads, total)) for core in range(total))
    return Machine(tuple(tuple(itertools.islice(cores, size)) for size in sizes), quota)


def places(threads, *spans):
    return [Place(threads, frozenset(range(*span))) for span in spans]


FIRST, SECOND, BOTH = (0, 32), (32, 64), (0, 64)
CASES = {
    "a node each": (machine(32, 32), 2, places(32, FIRST, SECOND)),
    "eight cores each": (machine(32, 32), 8, places(8, *((n, n + 8) for n in range(0, 64, 8)))),
    "small shares": (machine(32, 32), 32, places(2, *[FIRST] * 16, *[SECOND] * 16)),
    "one rank": (machine(32, 32), 1, places(64, BOTH)),
    "two nodes each": (machine(16, 16, 16, 16), 2, places(32, FIRST, SECOND)),
    "three on two nodes": (machine(32, 32), 3, places(16, (0, 16), (16, 32), SECOND)),
    "five on four nodes": (
        machine(10, 10, 10, 10),
        5,
        places(8, *((n, n + 8) for n in range(0, 40, 8))),
    ),
    "unequal nodes": (machine(16, 8), 3, places(8, (0, 8), (8, 16), (16, 24))),
    "a sliver of a node": (machine(15, 1), 2, places(7, (0, 7), (7, 15))),
    "a laptop": (machine(8), 3, places(2, *[(0, 8)] * 3)),
    "more ranks than cores": (machine(1, 1), 4, places(1, (0, 1), (0, 1), (1, 2), (1, 2))),
    "a quota": (machine(32, 32, quota=16), 4, places(4, FIRST, FIRST, SECOND, SECOND)),
    "a quota on one node": (machine(64, quota=9.5), 2, places(4, BOTH, BOTH)),
    "a quota below one": (machine(64, quota=0.5), 2, places(1, BOTH, BOTH)),
    "an ample quota": (machine(64, quota=100), 2, places(32, FIRST, SECOND)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_plan(case):
    described, ranks, expected = CASES[case]
    assert plan(described, ranks) == expected


def test_hyperthreads_add_no_threads_and_stay_with_their_core():
    assert plan(machine(8, hyperthreads=2), 2) == [
        Place(4, frozenset({0, 1, 2, 3, 8, 9, 10, 11})),
        Place(4, frozenset({4, 5, 6, 7, 12, 13, 14, 15})),
    ]


def test_the_users_threads_stand_and_have_room():
    described = machine(32, 32, quota=8)
    for threads in (1, 16):
        assert plan(described, 4, threads) == places(threads, FIRST, FIRST, SECOND, SECOND)
    assert plan(described, 4, 17) == places(17, *[BOTH] * 4)


@settings(deadline=None, database=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 48), min_size=1, max_size=8),
    hyperthreads=st.sampled_from([1, 2, 4]),
    quota=st.just(math.inf) | st.floats(0.01, 200),
    ranks=st.integers(1, 16) | st.integers(1, 200),
)
def test_any_machine_is_used_well_and_never_overloaded(sizes, hyperthreads, quota, ranks):
    described = machine(*sizes, hyperthreads=hyperthreads, quota=quota)
    planned, total = plan(described, ranks), sum(sizes)
    [threads] = {place.threads for place in planned}
    assert len(planned) == ranks
    most = max(1, int(min(total, quota) / ranks))
    assert 0.75 * most <= threads <= most
    nodes = [frozenset().union(*node) for node in described.nodes]
    for mask in {place.cpus for place in planned}:
        cores = len(mask) // hyperthreads
        assert mask <= frozenset().union(*nodes)
        assert cores >= 4 or any(node <= mask for node in nodes)
        if ranks <= total:
            assert sum(place.threads for place in planned if place.cpus <= mask) <= cores
