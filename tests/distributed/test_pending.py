"""Any number of calls may be pending, on a fixed number of threads."""

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.distributed.trouble import await_file, failure_of, ones, recovers, status
from tests.support import once

pytestmark = once

# More than the device has streams.
MANY = 9000


def send_or_receive(rank, row, tag=0):
    return dist.isend(row, 0, tag=tag) if rank else dist.irecv(row, 1, tag=tag)


def start(rank, kind, rows):
    if kind == "receives":
        return [send_or_receive(rank, row) for row in rows]
    if kind == "strided":
        return [send_or_receive(rank, row[::2]) for row in rows]
    if kind == "any source":
        return [dist.isend(row, 0) if rank else dist.irecv(row) for row in rows]
    if kind == "tags, sent last first":
        order = range(len(rows))[:: -1 if rank else 1]
        return [send_or_receive(rank, rows[tag], tag) for tag in order]
    if kind == "futures of receives":
        return [send_or_receive(rank, row).get_future() for row in rows]
    if kind == "temporaries":
        return [dist.all_reduce(row.clone(), async_op=True) for row in rows]
    works = (dist.broadcast(row, 1, async_op=True) for row in rows)
    return [work.get_future() for work in (list(works) if kind == "late futures" else works)]


def many_pending(rank, world, kind, count, device, posted):
    want = torch.arange(count * 3.0).view(count, 3)
    data = (want * rank).to(device)
    if rank == 1:
        await_file(posted)
    before = status("Threads")
    works = start(rank, kind, data.unbind())
    threads = status("Threads") - before
    posted.touch()
    for work in works:
        work.wait()
    columns = slice(None, None, 2 if kind == "strided" else 1)
    assert torch.equal(data.cpu()[:, columns], want[:, columns] * (rank or kind != "temporaries"))
    dist.barrier()
    return threads


KINDS = [
    "receives",
    "strided",
    "any source",
    "tags, sent last first",
    "futures of receives",
    "futures",
    "late futures",
    "temporaries",
]
ROUTES = {"host": ("host", "tenon"), "sim": ("sim3", "tenon"), "gloo": ("host", "cpu")}


@pytest.mark.parametrize("count", [None, pytest.param(100_000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("route", ROUTES)
def test_pending_calls_take_few_threads(route, kind, count, tmp_path):
    driver, device = ROUTES[route]
    count = count or (MANY if route == "host" else 500)
    threads = ranks.run(many_pending, kind, count, device, tmp_path / "posted", driver=driver)
    assert max(threads) < 20


def answers_the_last_first(rank, world):
    """Nothing else is sent until the receive that was posted last has been answered."""
    inbox = torch.zeros(1000, device="tenon")
    if rank == 0:
        works = [dist.irecv(inbox[tag], 1, tag=tag) for tag in range(1000)]
        works[-1].wait()
        dist.send(ones(1), 1)
        assert all(work.wait() for work in works)
        assert inbox.eq(1).all()
    else:
        dist.send(ones(1), 0, tag=999)
        dist.recv(ones(1), 0)
        for tag in range(999):
            dist.send(ones(1), 0, tag=tag)


def test_a_queued_receive_starts_when_it_is_waited_for():
    ranks.run(answers_the_last_first, driver="host")


def batch_behind_a_full_lane(rank, world):
    inbox = torch.zeros(101, device="tenon")
    if rank == 0:
        works = [dist.irecv(each, 1) for each in inbox[:100]]
        batch = [dist.P2POp(dist.irecv, inbox[100], 1), dist.P2POp(dist.isend, ones(1), 1)]
        assert all(work.wait() for work in works + dist.batch_isend_irecv(batch))
        assert inbox.tolist() == list(range(101))
    else:
        dist.recv(inbox[0], 0)
        for each in torch.arange(101.0).tenon():
            dist.send(each, 0)


@pytest.mark.parametrize("driver", ["host", "sim3"])
def test_a_batchs_send_does_not_wait_behind_queued_receives(driver):
    ranks.run(batch_behind_a_full_lane, driver=driver)


def fails_with_a_queue(rank, world):
    inbox = torch.zeros(300, 4, device="tenon")
    works = [dist.irecv(row[::2], 1) for row in inbox] if rank == 0 else []
    dist.all_reduce(torch.ones(1))
    if rank == 1:
        dist.group.WORLD.abort()
    assert all("rank 1" in failure_of(work.wait) for work in works[::37])
    recovers(rank, world)
    torch.tenon.synchronize()


@pytest.mark.parametrize("driver", ["host", "sim1", "sim3"])
def test_a_failure_reaches_the_queued_calls(driver):
    ranks.run(fails_with_a_queue, driver=driver)
