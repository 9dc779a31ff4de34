"""Groups ask little of the job's key-value store, and leave nothing in it."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.distributed.trouble import WAITS, failure_of, recovers, set_timeout, works
from tests.support import once
from torch_tenon.distributed import reinit_process_group
from torch_tenon.distributed._rendezvous import rendezvous

pytestmark = once


class PlainStore(dist.Store):
    """Has only what a user's store must have, and counts its calls."""

    def __init__(self, shared):
        super().__init__()
        self.shared, self.calls = shared, 0

    def set(self, key, value):
        self.calls += 1
        self.shared.set(key, value)

    def get(self, key):
        self.calls += 1
        assert self.shared.check([key]), f"get({key!r}) would block"
        return self.shared.get(key)

    def add(self, key, amount):
        self.calls += 1
        return self.shared.add(key, amount)

    def check(self, keys):
        self.calls += 1
        return self.shared.check(keys)


class WaitingStore(PlainStore):
    """Gloo needs `wait` too."""

    def wait(self, keys, timeout):
        self.shared.wait(keys, timeout)


def tcp_server():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


# The rendezvous, with threads for ranks


def meet(stores, *, world=None, timeout=120, unready=(), before_last=lambda: None):
    """`stores` has the ranks that come. Gives the result or the error of each."""

    def join(rank):
        limit = timedelta(seconds=timeout)
        try:
            return rendezvous(
                stores[rank], "g", rank, world or len(stores), limit, rank not in unready
            )
        except dist.DistBackendError as error:
            return str(error)

    with ThreadPoolExecutor(len(stores)) as pool:
        *early, last = stores
        results = [pool.submit(join, rank) for rank in early]
        before_last()
        return [each.result() for each in [*results, pool.submit(join, last)]]


def assert_met(results, ready=True):
    """The ranks share one store, which was empty."""
    counts = [store.add("count", 1) for store, _ in results]
    assert counts == list(range(1, len(results) + 1))
    assert {each for _, each in results} == {ready}


@pytest.fixture(params=["hash", "file", "tcp", "plain"])
def three(request, tmp_path):
    """A store for each of three ranks, and one that sees their keys."""
    kind = request.param
    shared = tcp_server() if kind == "tcp" else dist.HashStore()
    make = {
        "hash": lambda: shared,
        "file": lambda: dist.FileStore(str(tmp_path / "store")),
        "tcp": lambda: dist.TCPStore("127.0.0.1", shared.port),
        "plain": lambda: PlainStore(shared),
    }[kind]
    return {rank: make() for rank in range(3)}, make() if kind == "file" else shared


def test_each_rendezvous_gives_a_fresh_prefix_and_one_verdict(three):
    stores, _ = three
    for unready in ([], [0], [2], []):
        assert_met(meet(stores, unready=unready), ready=not unready)


@pytest.mark.parametrize("missing", [0, 2])
def test_a_failed_rendezvous_neither_misleads_the_next_nor_outlasts_it(three, missing):
    stores, shared = three
    before = shared.num_keys()
    others = {rank: store for rank, store in stores.items() if rank != missing}
    assert all("to join it" in message for message in meet(others, world=3, timeout=0.2))
    # What the others wrote must not stand in for them.
    [message] = meet({missing: stores[missing]}, world=3, timeout=0.05)
    assert f"waiting for {'rank 0' if missing else 'rank 1, rank 2'} to join it" in message
    results = meet(stores)
    assert shared.num_keys() == before or isinstance(stores[0], PlainStore)
    assert_met(results)


def test_a_rank_that_died_while_asking_holds_nobody_up():
    class Dying(PlainStore):
        def set(self, key, value):
            raise KeyboardInterrupt

    shared = dist.HashStore()
    with pytest.raises(KeyboardInterrupt):
        rendezvous(Dying(shared), "g", 1, 2, timedelta(seconds=1))
    results = meet({0: shared, 1: shared})
    assert shared.num_keys() == 0
    assert_met(results)


def test_a_store_that_cannot_delete_does_not_slow_later_meetings():
    shared = dist.HashStore()
    for _ in range(50):
        meet({rank: PlainStore(shared) for rank in range(4)})
    alone = PlainStore(shared)
    meet({0: alone}, world=4, timeout=0)
    assert alone.calls < 10


def test_waiting_for_a_late_one_of_1024_ranks_takes_few_calls_each():
    shared = dist.HashStore()
    stores = {rank: PlainStore(shared) for rank in range(1024)}
    results = meet(stores, before_last=lambda: time.sleep(1))
    # One look at every rank by every rank would be 1,024 each.
    assert sum(store.calls for store in stores.values()) < 200 * 1024
    assert_met(results)


def test_rank_0_polls_one_key_however_many_are_late():
    class Noting(PlainStore):
        def check(self, keys):
            polled.update(keys)
            return super().check(keys)

    polled = set()
    meet({0: Noting(dist.HashStore())}, world=1024, timeout=0.3)
    assert len(polled) <= 1


def test_the_others_name_the_missing_ranks_without_asking_about_each():
    shared = dist.HashStore()
    stores = {rank: PlainStore(shared) for rank in (0, 1, 1000)}
    messages = meet(stores, world=1024, timeout=2)
    named = ", ".join(f"rank {rank}" for rank in range(1024) if rank not in stores)
    assert set(messages) == {f"Group g timed out after 2 s waiting for {named} to join it."}
    assert all(store.calls < 100 for store in stores.values())


def is_interrupted(_rank, _world, rank):
    server = tcp_server()

    def interrupt():
        while not server.check(["mail/count"]):  # On the connection that the rank is using.
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Thread(target=interrupt).start()
        rendezvous(server, "g", rank, 2, timedelta(hours=1))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_waiting_rank_lets_other_threads_use_the_store_and_heeds_ctrl_c(rank):
    ranks.run(is_interrupted, rank, world=1, driver="host")


# Whole groups

_kept = []


def joins(rank, world, address, plain=False):
    if isinstance(address, int):
        store = dist.TCPStore("127.0.0.1", address)
    else:
        store = dist.FileStore(address)
    _kept.append(WaitingStore(store) if plain else store)
    torch.tenon.set_device(rank)
    device = torch.device("tenon", rank)
    dist.init_process_group("tenon", store=_kept[-1], rank=rank, world_size=world, device_id=device)


def times_out(rank, world):
    """It leaves reports of progress and of failure."""
    set_timeout(0.4)
    return failure_of(WAITS["all_reduce"]) if rank == 0 else None


def makes_and_destroys_groups(rank, world):
    """Returns how many descriptors are open afterwards."""
    for make in (dist.new_group, lambda: dist.split_group(split_ranks=[[0, 1]])):
        group = make()
        dist.all_reduce(torch.ones(1, device="tenon"), group=group)
        dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)
    del group
    gc.collect()
    # A store's file is open for a moment whenever a watchdog looks at it.
    return min(time.sleep(0.02) or len(os.listdir("/proc/self/fd")) for _ in range(5))


def destroys(rank, world):
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["file", "tcp"])
@pytest.mark.parametrize("driver", ["host", "sim1"])
def test_groups_and_repairs_leave_no_keys_and_no_connections(driver, kind, tmp_path):
    path = str(tmp_path / "store")
    store = tcp_server() if kind == "tcp" else dist.FileStore(path)
    address = store.port if kind == "tcp" else path

    def keys():
        return [key for key in store.list_keys() if "/" in key.strip("/")]

    with ranks.Ranks(2, driver, backend=None) as pair:
        pair.run(joins, address)
        assert keys() == []
        descriptors = pair.run(makes_and_destroys_groups)
        assert pair.run(makes_and_destroys_groups) == descriptors
        pair.run(works)
        assert "no word from rank 1" in pair.run(times_out)[0]
        assert keys() != []
        pair.run(repairs)
        assert keys() == []
        pair.run(works)
        pair.run(times_out)
        pair.run(destroys)
        if kind == "tcp":
            pair.run(joins, address)
        assert keys() == []


def repairs(rank, world):
    set_timeout(120)
    reinit_process_group()


def hears_of_the_failure(rank, world):
    """The first call may succeed on what rank 0 had sent."""
    return failure_of(lambda: [WAITS["all_reduce"]() for _ in range(2)])


def test_a_store_with_few_methods_serves_failures_and_repairs(tmp_path):
    with ranks.Ranks(2, "sim1", backend=None) as pair:
        pair.run(joins, str(tmp_path / "store"), True)
        pair.run(works)
        assert "no word from rank 1" in pair.run(times_out)[0]
        assert "rank 0 has left" in pair.run(hears_of_the_failure)[1]
        pair.run(recovers)
        pair.run(destroys)


def test_destroying_a_group_is_quiet_once_its_store_has_gone():
    server = tcp_server()
    with ranks.Ranks(2, "host", backend=None) as pair:
        pair.run(joins, server.port)
        del server
        pair.run(destroys)
        assert "c10d" not in pair.log(0) + pair.log(1)


def destroys_with_a_stalled_store(rank, world):
    stalled, never = threading.Event(), threading.Event()

    class Stalling(WaitingStore):
        def add(self, key, amount):
            return never.wait() if stalled.is_set() else super().add(key, amount)

    _kept.append(Stalling(dist.HashStore()))
    dist.init_process_group("tenon", store=_kept[-1], rank=0, world_size=1)
    stalled.set()
    dist.destroy_process_group()


def test_destroying_a_group_gives_up_on_a_stalled_store():
    with ranks.Ranks(1, "host", backend=None) as alone:
        alone.run(destroys_with_a_stalled_store)


def test_gloo_keeps_its_addresses_if_it_connects_late():
    with ranks.Ranks(3, "host", TORCH_GLOO_LAZY_INIT="1") as three:
        three.run(works)
