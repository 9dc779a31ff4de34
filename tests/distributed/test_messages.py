"""Sends and receives, and work that must progress while other work waits for a peer."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.distributed.values import DTYPES, PLACES, blank, check, dense, reduced, strided, values
from tests.support import once
from torch_tenon.distributed import recent_collectives

pytestmark = once


def wait_all(works):
    for work in works:
        work.wait()


def around_a_ring(rank, world):
    after, before = (rank + 1) % world, (rank - 1) % world
    cases = [(dense, dtype, 5) for dtype in DTYPES]
    cases += [(place, torch.float32, size) for place in PLACES for size in (0, 300_000)]
    for place, dtype, size in cases:
        inbox = blank(place, size, dtype=dtype)
        arrival = dist.irecv(inbox, before)
        dist.send(place(values(rank, size, dtype=dtype)), after)
        arrival.wait()
        check(inbox, values(before, size, dtype=dtype), f"{place} {dtype}")


def order_is_kept_across_layouts_and_batches(rank, world):
    places = [strided, dense, dense, strided] * 3
    if rank == 0:
        sends = [dist.P2POp(dist.isend, place(values(i, 9)), 1) for i, place in enumerate(places)]
        works = dist.batch_isend_irecv(sends[:5])
        wait_all(works + [dist.isend(send.tensor, 1) for send in sends[5:]])
    elif rank == 1:
        inboxes = [blank(place, 9) for place in places]
        wait_all([dist.irecv(inbox, 0) for inbox in inboxes])
        check(inboxes, [values(i, 9) for i in range(len(places))])


def tags_match_in_any_order(rank, world):
    """The second is awaited, and answered, before the first is even sent."""
    for place in PLACES:
        first, second = place(values(1, 4)), place(values(2, 4))
        if rank == 0:
            dist.send(second, 1, tag=7)
            dist.recv(second, 1)
            check(second, values(2, 4) * 2)
            dist.send(first, 1, tag=3)
        elif rank == 1:
            works = [dist.irecv(first.zero_(), 0, tag=3), dist.irecv(second.zero_(), 0, tag=7)]
            works[1].wait()
            dist.send(second * 2, 0)
            works[0].wait()
            check(first, values(1, 4))


def from_any_source(rank, world):
    for place in PLACES:
        for tag in (0, 5):
            if rank == 0:
                senders = []
                for _ in range(1, world):
                    inbox = blank(place, 6)
                    senders.append(dist.recv(inbox, tag=tag))
                    check(inbox, values(senders[-1], 6))
                assert sorted(senders) == list(range(1, world))
            else:
                dist.send(place(values(rank, 6)), 0, tag=tag)
            dist.barrier()


def a_named_receive_does_not_overtake_one_from_any_source(rank, world):
    first, second = blank(dense, 6), blank(dense, 6)
    works = [dist.irecv(first), dist.irecv(second, 1)] if rank == 0 else []
    dist.barrier()
    if rank == 1:
        works = [dist.isend(dense(values(each, 6)), 0) for each in (1, 2)]
    wait_all(works)
    if rank == 0:
        check(first, values(1, 6))
        check(second, values(2, 6))
    dist.barrier()


def a_batchs_send_does_not_wait_for_a_receive_from_any_source(rank, world):
    first, second, outbox = blank(dense, 6), blank(dense, 6), dense(values(0, 6))
    if rank == 0:
        batch = [dist.P2POp(dist.isend, outbox, 1), dist.P2POp(dist.irecv, second, 1)]
        wait_all([dist.irecv(first), *dist.batch_isend_irecv(batch)])
        check(first, values(1, 6))
        check(second, values(2, 6))
    if rank == 1:
        dist.recv(first, 0)
        check(first, values(0, 6))
        wait_all([dist.isend(dense(values(each, 6)), 0) for each in (1, 2)])
    dist.barrier()


def a_batch_with_its_receives_first(rank, world):
    # The second size is too large to wait in a buffer.
    for place, size in [(dense, 5), (dense, 1 << 19), (strided, 5), (PLACES[2], 5)]:
        inboxes = [blank(place, size) for _ in range(world)]
        outbox = place(values(rank, size))
        batch = [dist.P2POp(dist.irecv, inboxes[peer], peer) for peer in range(world)]
        batch += [dist.P2POp(dist.isend, outbox, peer) for peer in range(world)]
        wait_all(dist.batch_isend_irecv(batch))
        check(inboxes, [values(peer, size) for peer in range(world)])
        last = recent_collectives()[-1]
        assert last["collective"] == "batch_isend_irecv"
        assert last["detail"] == f"of {2 * (world - 1)} messages"


def two_threads_have_batches_open(rank, world):
    inboxes, group = [blank(dense, 3) for _ in range(2)], dist.group.WORLD
    device, both_open = inboxes[0].device, threading.Barrier(2)

    def send(tag):
        group._start_coalescing(device)
        dist.isend(values(tag, 3).to(device), 1, tag=tag)
        both_open.wait()
        group._end_coalescing(device).wait()

    if rank == 0:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(send, range(2)))
    elif rank == 1:
        wait_all([dist.irecv(inbox, 0, tag=tag) for tag, inbox in enumerate(inboxes)])
        check(inboxes, [values(tag, 3) for tag in range(2)])


def a_batch_leaves_another_threads_calls_alone(rank, world):
    total, inbox = dense(values(rank, 3)), blank(dense, 3)
    summed = []

    def reduce():
        dist.all_reduce(total)
        summed.append(total.cpu())

    class Interrupted(dist.P2POp):
        """Another thread runs while the batch is being put together."""

        @property
        def tag(self):
            if sys._getframe(1).f_code.co_name.endswith("batch_isend_irecv"):
                thread = threading.Thread(target=reduce)
                thread.start()
                thread.join()
            return 0

        @tag.setter
        def tag(self, _):
            pass

    send = dist.P2POp(dist.isend, dense(values(rank, 3)), (rank + 1) % world)
    wait_all(dist.batch_isend_irecv([send, Interrupted(dist.irecv, inbox, (rank - 1) % world)]))
    check(inbox, values((rank - 1) % world, 3))
    torch.testing.assert_close(summed, [reduced("SUM", [values(r, 3) for r in range(world)])])


def a_pending_receive_leaves_collectives_alone(rank, world):
    inbox = blank(dense, 4)
    arrival = dist.irecv(inbox, 1) if rank == 0 else None
    slots = [blank(dense, 4) for _ in range(world)] if rank == 0 else None
    dist.gather(dense(values(rank, 4)), slots, 0)
    if rank == 0:
        check(slots, [values(each, 4) for each in range(world)])
        assert not arrival.is_completed()
    dist.barrier()
    if rank == 1:
        dist.send(dense(values(9, 4)), 0)
    elif rank == 0:
        arrival.wait()
        check(inbox, values(9, 4))


def groups_used_in_opposite_orders(rank, world):
    groups = [dist.new_group(), dist.new_group()]
    parts = [values(each, 50_000) for each in range(world)]
    for place in PLACES:
        work = {}
        for index in (0, 1) if rank % 2 else (1, 0):
            x = place(parts[rank] * (index + 1))
            work[index] = dist.all_reduce(x, group=groups[index], async_op=True).get_future()
        for index in (0, 1):
            check(work[index].wait(), [reduced("SUM", parts) * (index + 1)], place)
    for group in groups:
        dist.destroy_process_group(group)


def asynchronous_calls_wait_for_no_peer(rank, world):
    """The other ranks start only once rank 0 says that all its calls have returned."""
    go = torch.zeros(1)
    mine, whole = strided(values(rank, 4)), dense(values(rank, world, 4))
    slots = [blank(strided, 4) for _ in range(world)]
    flags, shuffled = dense(values(rank, 4, dtype=torch.bool)), blank(dense, world, 4)
    if rank != 0:
        dist.broadcast(go, 0)
    works = [
        dist.all_reduce(whole, async_op=True),
        dist.all_gather(slots, mine, async_op=True),
        dist.all_reduce(flags, dist.ReduceOp.BXOR, async_op=True),
        dist.all_to_all_single(shuffled, whole, [1] * world, [1] * world, async_op=True),
        dist.barrier(async_op=True),
    ]
    if rank == 0:
        assert not any(work.is_completed() for work in works)
        dist.broadcast(go, 0)
    torch.tenon.synchronize()
    check(slots, [values(each, 4) for each in range(world)])
    total = reduced("SUM", [values(each, world, 4) for each in range(world)])
    check(shuffled, total[rank].expand(world, 4))
    assert all(work.is_completed() for work in works)


@pytest.mark.parametrize(
    "case",
    [
        around_a_ring,
        order_is_kept_across_layouts_and_batches,
        tags_match_in_any_order,
        from_any_source,
        a_named_receive_does_not_overtake_one_from_any_source,
        a_batchs_send_does_not_wait_for_a_receive_from_any_source,
        a_batch_with_its_receives_first,
        two_threads_have_batches_open,
        a_batch_leaves_another_threads_calls_alone,
        a_pending_receive_leaves_collectives_alone,
        groups_used_in_opposite_orders,
        asynchronous_calls_wait_for_no_peer,
    ],
)
def test_with_peers(on_peers, case):
    on_peers(case)


def sends_beside_the_store(rank, world):
    store, x = dist.distributed_c10d._get_default_store(), dense(values(rank, 4))
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    dist.barrier()
    before = os.path.getsize(store.path)
    for _ in range(200):
        dist.recv(x, 0) if rank else dist.send(x, 1)
    dist.barrier()
    return os.path.getsize(store.path) - before


def test_a_healthy_send_does_not_write_the_store():
    """A FileStore appends each write to its file. A slow barrier may write its progress."""
    assert max(ranks.run(sends_beside_the_store, driver="sim3")) < 1000
