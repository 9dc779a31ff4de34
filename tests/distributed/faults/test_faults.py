"""A failing or misbehaving rank gives the others an exception that names the cause."""

import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests import ranks
from tests.distributed.trouble import (
    TRANSPORTS,
    WAITS,
    await_file,
    failure_of,
    ones,
    recovers,
    set_timeout,
    works,
)
from tests.distributed.values import (
    Op,
    all_gather_single,
    blank,
    check,
    dense,
    on_cpu,
    reduce_scatter_single,
)
from tests.support import once
from torch_tenon.distributed import recent_collectives

pytestmark = once

# Dead and stalled ranks


def rank_1_dies(rank, world, wait):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return failure_of(WAITS[wait])


@pytest.mark.parametrize("wait", ["all_reduce", "future", "unwaited", "cpu", "recv"])
@pytest.mark.parametrize("driver", TRANSPORTS)
def test_a_dead_rank_is_named_before_the_timeout(driver, wait):
    with ranks.Ranks(2, driver, group_timeout=3600) as group:
        group.run(works)
        message = group.run(rank_1_dies, wait, ignoring=[1])[0]
    assert re.search(r"(all_reduce|recv) #\d on group 0.*rank 1\b", message), message


@pytest.mark.parametrize("driver", TRANSPORTS)
def test_a_dead_rank_is_named_on_every_living_one(driver):
    """In Gloo's ring, rank 3 has no traffic with rank 1."""
    with ranks.Ranks(4, driver, group_timeout=3600) as group:
        group.run(works)
        first, _, *others = group.run(rank_1_dies, "all_reduce", ignoring=[1])
    for message in (first, *others):
        assert re.search(r"all_reduce #2 on group 0.*rank 1\b", message), message
        assert driver == "sim1" or "rank 1 has exited or was killed" in message


def rank_1_stalls(rank, world, wait):
    set_timeout(1.5)
    return None if rank == 1 else failure_of(WAITS[wait])


@pytest.mark.parametrize(
    ("driver", "world", "wait"),
    [
        *((driver, 3, "all_reduce") for driver in TRANSPORTS),
        ("host", 2, "future"),
        ("host", 2, "recv"),
        ("sim1", 2, "recv"),
        ("sim3", 2, "composed"),
    ],
)
def test_a_stalled_rank_is_named_at_the_timeout(driver, world, wait):
    with ranks.Ranks(world, driver) as group:
        group.run(works)
        messages = group.run(rank_1_stalls, wait)
        call = "recv #1" if wait == "recv" else "all_reduce #2"
        named = rf"{call} on group 0: (no word from|waiting for) rank 1: timed out after 1.5 s"
        assert all(re.search(named, message) for message in messages[::2]), messages
        assert re.search(rf"\[tenon\] +{call} of \d+ .* pending", group.log(0))
        group.run(recovers)


def stalls_with_the_store(rank, world, port):
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    store = dist.TCPStore("127.0.0.1", port, world, rank == 0, master_listen_fd=listener)
    dist.init_process_group("tenon", store=store, rank=rank, world_size=world)
    works(rank, world)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    set_timeout(1.5)
    return failure_of(WAITS["all_reduce"])


def test_a_stalled_rank_that_holds_the_store_is_named():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ranks.Ranks(2, "sim1", backend=None) as pair:
        message = pair.run(stalls_with_the_store, port, ignoring=[0])[1]
    assert re.search("no word from rank 0, nor from the store.*timed out after 1.5 s", message)


def impatient(rank, world):
    x = ones()
    if rank == 0:
        work = dist.all_reduce(x, async_op=True)
        message = failure_of(lambda: work.wait(timedelta(seconds=0.1)))
        assert "no word from rank 1: wait() timed out after 0.1 s" in message, message
    dist.broadcast(torch.zeros(1), 0)
    work.wait() if rank == 0 else dist.all_reduce(x)
    check(x, torch.full((1024,), 2.0))


@pytest.mark.parametrize("driver", TRANSPORTS)
def test_a_wait_with_a_limit_gives_up_without_ending_the_work(driver):
    ranks.run(impatient, driver=driver)


def joins_alone(rank, world, store):
    return failure_of(
        lambda: dist.init_process_group(
            "tenon",
            store=dist.FileStore(store),
            rank=0,
            world_size=3,
            timeout=timedelta(seconds=0.2),
        )
    )


def test_ranks_that_never_join_are_named(tmp_path):
    with ranks.Ranks(1, "host", backend=None) as alone:
        [message] = alone.run(joins_alone, str(tmp_path / "store"))
    assert "waiting for rank 1, rank 2 to join" in message


def a_failure_that_the_watchdog_sees_first(rank, world, between):
    x = ones()
    dist.barrier()

    def reduce_and_read():
        with torch.tenon.stream(torch.tenon.Stream(priority=-3)):
            work = dist.all_reduce(x, async_op=between == "future")
        if between == "future":
            work.get_future()
        while recent_collectives()[-1]["state"] == "pending":
            time.sleep(0.01)
        if between == "destroy":
            dist.destroy_process_group()
        x.cpu()

    return failure_of(reduce_and_read)


@pytest.mark.parametrize(
    ("number", "between"), [(3, "nothing"), (3, "destroy"), (2, "future"), (3, "future")]
)
def test_a_failure_is_not_lost_to_the_watchdog(number, between):
    """The driver reports it once, and the result must not then be read as if all were well."""
    # The barrier is the driver's first collective, and the second compares the ranks' devices.
    settings = {"TENON_SIM_FAULT": f"collective:{number}", "TENON_SIM_SLOW_PRIORITY_MS": "60"}
    with ranks.Ranks(1, "sim3", **settings) as alone:
        [message] = alone.run(a_failure_that_the_watchdog_sees_first, between)
    assert "injected collective fault" in message


def fails_beside_prefetching_threads(rank, world, folder):
    model = DistributedDataParallel(torch.nn.Linear(2, 1).to("tenon"))

    def prefetch(stop):
        while not stop.wait(0.001):
            failure_of(lambda: torch.ones(4).to(f"tenon:{rank}"))

    for attempt in range(4):
        model(ones(2)).sum().backward()
        loss, stop = model(ones(2)).sum(), threading.Event()
        dist.barrier()
        if rank == 1:
            await_file(folder / str(attempt))
            time.sleep(0.1)
        else:
            with ThreadPoolExecutor(3) as pool:
                pool.map(prefetch, [stop] * 3)
                (folder / str(attempt)).touch()
                message = failure_of(loss.backward)
                stop.set()
            assert "rank 1" in message, message
        recovers(rank, world)


@pytest.mark.parametrize("driver", TRANSPORTS)
def test_a_failed_all_reduce_reaches_the_training_thread(driver, tmp_path):
    ranks.run(fails_beside_prefetching_threads, tmp_path, driver=driver)


def passes_on_a_bad_index(rank, world):
    calls = {
        "all_reduce": dist.all_reduce,
        "async": lambda x: dist.all_reduce(x, async_op=True).wait(),
        "future": lambda x: dist.all_reduce(x, async_op=True).get_future().wait(),
        "composed": lambda x: dist.all_reduce(x, Op.AVG),
        "broadcast": lambda x: dist.broadcast(x, 1),
        "send": lambda x: dist.send(x, 0) if rank else dist.recv(x, 1),
    }

    def pass_on(call, table, index):
        with torch.tenon.Stream(priority=-3):
            call(picked := table[index])
            picked.cpu()

    for call in calls.values():
        table, index = ones(4), torch.tensor([99 * rank]).tenon()
        torch.tenon.synchronize()
        cause = "out of bounds" if rank else "rank 1 has (left|exited)"
        with pytest.raises((RuntimeError, IndexError), match=cause):
            pass_on(call, table, index)
        recovers(rank, world)


@pytest.mark.parametrize("driver", ["sim2", "sim3"])
def test_a_failed_kernels_output_is_not_passed_to_the_peers(driver):
    with ranks.Ranks(2, driver, TENON_SIM_SLOW_PRIORITY_MS="30") as pair:
        pair.run(works)
        pair.run(passes_on_a_bad_index)


# Ranks that disagree

MISMATCHES = {
    "size": (lambda r: dist.all_reduce(ones(512 if r else 1024)), "1024 float32", "512 float32"),
    "dtype": (lambda r: dist.all_reduce(ones().int() if r else ones()), "float32", "int32"),
    "reduction": (lambda r: dist.all_reduce(ones(), Op.MAX if r else Op.SUM), "SUM", "MAX"),
    "root": (lambda r: dist.broadcast(ones(), r), "from rank 0", "from rank 1"),
    "collective": (
        lambda r: dist.barrier() if r else dist.all_reduce(ones()),
        "all_reduce",
        "barrier",
    ),
    "splits": (
        lambda r: dist.all_to_all_single(ones(8 - r), ones(8), [4 - r, 4], [4, 4]),
        "rank 0 sends 4 values to rank 1",
        "which expects 3",
    ),
    "gather": (
        lambda r: dist.group.WORLD.gather([] if r else [ones(3), ones(3)], ones(3 + r), 0).wait(),
        "3 float32",
        "4 float32",
    ),
}


def disagree(rank, world):
    for name, (action, *sides) in MISMATCHES.items():
        message = failure_of(lambda action=action: action(rank))
        assert all(side in message for side in sides), f"{name}: {message}"
        assert all(side in failure_of(dist.barrier) for side in sides), "the group stays failed"
        recovers(rank, world, rebuild_link=name != "root")


@pytest.mark.parametrize("driver", TRANSPORTS)
def test_mismatches_show_both_sides_on_every_rank(driver):
    """Shared memory needs no setting for it."""
    settings = {} if driver == "host" else {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    ranks.run(disagree, driver=driver, **settings)


def bad_arguments(rank, world):
    group, freed = dist.group.WORLD, ones(4)
    freed.untyped_storage().resize_(0)
    cases = {
        "cannot reduce float32 values with BAND": lambda: dist.all_reduce(ones(), Op.BAND),
        "cannot reduce bool values with AVG": lambda: dist.all_reduce(ones().bool(), Op.AVG),
        "needs a tensor of 8 values": lambda: all_gather_single(ones(7), ones(4)),
        "needs tensors of one dtype": lambda: reduce_scatter_single(ones(2), ones(4).int()),
        "on one device": lambda: all_gather_single(ones(8), torch.ones(4)),
        "a tensor for each of 2 ranks": lambda: dist.all_gather([ones(2)], ones(2)),
        "cannot split the rows": lambda: dist.all_to_all_single(ones(3), ones(3)),
        "elements share memory": lambda: dist.all_reduce(ones(1).expand(3)),
        r"freed with resize_\(0\)": lambda: dist.all_reduce(freed),
        "names rank 5, but the group has 2": lambda: group.send([ones()], 5, 0),
        "needs a tag from 0": lambda: dist.isend(ones(), 1 - rank, tag=-1),
        "send to itself only in a batch": lambda: dist.isend(ones(), rank),
    }
    for expected, action in cases.items():
        with pytest.raises((ValueError, TypeError, RuntimeError), match=expected):
            action()
    works(rank, world)


def test_bad_arguments_are_refused_and_leave_the_group_usable():
    ranks.run(bad_arguments, driver="host")


def remembers(rank, world):
    for _ in range(70):
        dist.all_reduce(ones(3))
    dist.broadcast(on_cpu(torch.ones(2, dtype=torch.int64)), 1)
    dist.recv(blank(dense, 5), 0) if rank else dist.send(ones(5), 1)
    return recent_collectives()


def test_recent_calls_are_given_on_request():
    calls = ranks.run(remembers, driver="host")[1]
    assert [(c["collective"], c["detail"], c["device"], c["state"]) for c in calls[-3:]] == [
        ("all_reduce", "of 3 float32 values with SUM", "tenon:1", "done"),
        ("broadcast", "of 2 int64 values from rank 1", "cpu", "done"),
        ("recv", "of 20 bytes from rank 0 with tag 0", "tenon:1", "done"),
    ]
    assert calls[-3]["sequence"] == calls[-4]["sequence"] + 1
    assert sum(call["device"] != "cpu" for call in calls) == 64
