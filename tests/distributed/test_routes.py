"""Connections that are made when they are first needed."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.distributed import test_messages as messages
from tests.distributed.values import blank, check, dense, values
from tests.support import once

pytestmark = once


def on_a_new_group(rank, world, case):
    """The case takes it for the default one, and finds none of its routes open."""
    default = dist.group.WORLD
    dist.group.WORLD = dist.new_group()
    try:
        case(rank, world)
        dist.barrier()
    finally:
        used, dist.group.WORLD = dist.group.WORLD, default
    dist.destroy_process_group(used)


def first_messages_wait_for_no_peer(rank, world):
    after, before, go = (rank + 1) % world, (rank - 1) % world, torch.zeros(1)
    outbox, inbox = dense(values(rank, 300_000)), blank(dense, 300_000)
    if rank != 0:
        dist.broadcast(go, 0)
    works = [dist.isend(outbox, after), dist.irecv(inbox, before)]
    if rank == 0:
        assert not any(work.is_completed() for work in works)
        dist.broadcast(go, 0)
    messages.wait_all(works)
    check(inbox, values(before, 300_000))


def a_first_batch_meets_messages_that_depend_on_each_other(rank, world):
    """Rank 0's message goes once around the ring, and comes back to the same batch."""
    outbox, inbox = dense(values(0, 5)), blank(dense, 5)
    if rank == 0:
        batch = [dist.P2POp(dist.isend, outbox, 1), dist.P2POp(dist.irecv, inbox, world - 1)]
        messages.wait_all(dist.batch_isend_irecv(batch))
    else:
        dist.recv(inbox, rank - 1)
        dist.send(inbox, (rank + 1) % world)
    check(inbox, values(0, 5))


def a_first_receive_does_not_hold_up_a_batch(rank, world):
    first, second = blank(dense, 5), blank(dense, 5)
    if rank == 0:
        early = dist.irecv(first, 1)
        batch = [dist.P2POp(dist.isend, dense(values(0, 5)), 1), dist.P2POp(dist.irecv, second, 1)]
        messages.wait_all([*dist.batch_isend_irecv(batch), early])
        check([first, second], [values(0, 5), values(1, 5)])
    elif rank == 1:
        dist.recv(first, 0)
        dist.send(first, 0)
        dist.send(dense(values(1, 5)), 0)


def a_first_receive_does_not_hold_up_one_from_any_source(rank, world):
    named, unnamed, go = blank(dense, 5), blank(dense, 5), torch.zeros(1)
    if rank == 0:
        early = dist.irecv(named, 1)
        assert dist.recv(unnamed) == 2
        dist.send(go, 1)
        early.wait()
        check([named, unnamed], [values(1, 5), values(2, 5)])
        return
    if rank == 1:
        dist.recv(go, 0)
    dist.send(dense(values(rank, 5)), 0)


def a_wait_for_a_first_message_blocks_only_the_stream(rank, world):
    """The peer posts its end only after the wait. Rank 0 sends, and then receives."""
    x, go = dense(values(rank, 5)), torch.zeros(1)
    for early, late in [(dist.isend, dist.irecv), (dist.irecv, dist.isend)] * (rank < 2):
        if rank == 0:
            early(x, 1).wait()
            dist.send(go, 1)
        else:
            dist.recv(go, 0)
            late(x, 0).wait()
        check(x, values(0, 5))


def a_first_all_to_all_waits_for_no_peer(rank, world):
    go, parts, got = torch.zeros(1), dense(values(rank, world)), blank(dense, world)
    dist.all_reduce(blank(dense, 1))
    torch.tenon.synchronize()
    if rank != 0:
        dist.broadcast(go, 0)
    work = dist.all_to_all_single(got, parts, async_op=True)
    if rank == 0:
        dist.broadcast(go, 0)
    work.wait()
    check(got, torch.stack([values(peer, world)[rank] for peer in range(world)]))


FIRST_USES = [
    first_messages_wait_for_no_peer,
    a_first_batch_meets_messages_that_depend_on_each_other,
    a_first_receive_does_not_hold_up_a_batch,
    a_first_receive_does_not_hold_up_one_from_any_source,
    a_wait_for_a_first_message_blocks_only_the_stream,
    a_first_all_to_all_waits_for_no_peer,
    messages.from_any_source,
    messages.a_named_receive_does_not_overtake_one_from_any_source,
    messages.a_batchs_send_does_not_wait_for_a_receive_from_any_source,
    messages.a_batch_with_its_receives_first,
    messages.a_pending_receive_leaves_collectives_alone,
]


@pytest.mark.parametrize("case", FIRST_USES)
def test_the_first_use_of_routes(case):
    ranks.run(on_a_new_group, case, world=3, driver="sim3-1.1", TENON_STAGING="quiet")


def sends_to_an_absent_rank(rank, world):
    if rank == 0:
        dist.isend(blank(dense, 3), 1)
        with pytest.raises(dist.DistBackendError, match=r"send #1.*rank 1.*timed out"):
            torch.tenon.synchronize()


@pytest.mark.sweep
def test_a_route_that_the_peer_never_opens_times_out():
    with ranks.Ranks(2, "sim3-1.1", group_timeout=5) as pair:
        pair.run(sends_to_an_absent_rank)


def sockets():
    links = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {link for link in links if link.startswith("socket:")}


def connections_made(rank, world):
    group, x = dist.new_group(), dense(values(rank, 3))
    slots = [blank(dense, 3) for _ in range(world)] if rank == 0 else None
    made = []
    for gathers in (False, True, True):
        before = sockets()
        dist.gather(x, slots, 0, group) if gathers else dist.all_reduce(x.clone(), group=group)
        made.append(bool(sockets() - before))
    if rank == 0:
        check(slots, [values(each, 3) for each in range(world)])
    dist.barrier()
    dist.destroy_process_group(group)
    return made


@pytest.mark.parametrize(("driver", "at_the_first_gather"), [("sim3", True), ("sim3-1.1", False)])
def test_only_a_collective_of_messages_makes_a_second_communicator(driver, at_the_first_gather):
    made = ranks.run(connections_made, world=3, driver=driver, TENON_STAGING="quiet")
    assert made == [[False, at_the_first_gather, False]] * 3
