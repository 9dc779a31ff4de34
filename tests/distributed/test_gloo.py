"""What is particular to Gloo as a transport. It carries both kinds of tensor on sim at level 1."""

import gc
import itertools
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.distributed.faults.test_faults import MISMATCHES
from tests.distributed.trouble import await_file, failure_of, ones, recovers, status, works
from tests.distributed.values import (
    Op,
    all_gather_single,
    blank,
    check,
    dense,
    on_cpu,
    reduce_op,
    reduce_scatter_single,
    reduced,
    values,
)
from tests.support import once
from torch_tenon.distributed import reinit_process_group

pytestmark = once

MIB = 2**20
QUIET = {"TENON_STAGING": "quiet"}


def on_gloo(body, *args, world=2, **settings):
    return ranks.run(body, *args, world=world, driver="sim1", **QUIET, **settings)


# Ranks that disagree. Rank 1 is the odd one out.


def wrong_split(odd, size):
    """Only rank 1's share of rank 0's values is wrong, which a third rank cannot see for itself."""
    world = dist.get_world_size()
    expected = [size - odd] + [size] * (world - 1)
    dist.all_to_all_single(ones(sum(expected)), ones(size * world), expected, [size] * world)


MORE_MISMATCHES = {
    **{name: MISMATCHES[name] for name in ("size", "dtype", "reduction", "root", "collective")},
    "none": (lambda r: dist.all_reduce(ones(0 if r else 5)), "of 0 float32", "of 5 float32"),
    "large": (lambda r: dist.all_reduce(ones(40_000 if r else MIB)), "of 40000", f"of {MIB}"),
    "cpu": (lambda r: dist.broadcast(torch.ones(40_000 if r else MIB), 0), "40000", f"{MIB}"),
    "small and large": (lambda r: dist.broadcast(ones(3 if r else MIB), 0), "of 3 ", f"of {MIB}"),
    "splits": (lambda r: wrong_split(r, 4), "rank 0 sends 4 values to rank 1", "expects 3"),
    "large splits": (lambda r: wrong_split(r, 200_000), "sends 200000", "expects 199999"),
}


def disagree(rank, world):
    for name, (action, *sides) in (MISMATCHES if world == 2 else MORE_MISMATCHES).items():
        message = failure_of(lambda action=action: action(int(rank == 1)))
        assert all(side in message for side in sides), f"{name}: {message}"
        assert "no word from" not in message, message
        recovers(rank, world)


@pytest.mark.parametrize("world", [2, 3])
def test_mismatches_show_both_sides_on_every_rank_with_no_setting(world):
    on_gloo(disagree, world=world)


def receives_another_size(rank, world):
    for sent, room in [(4, 2), (4, 64), (0, 1), (MIB, 4), (4, MIB), (MIB, MIB + 1)]:
        inbox = torch.full((room,), 7.0)
        if rank == 1:
            failure_of(lambda sent=sent: dist.send(torch.ones(sent), 0))
        else:
            message = failure_of(lambda inbox=inbox: dist.recv(inbox, 1))
            assert (
                f"rank 1 sent {4 * sent} bytes, but rank 0 expected {4 * room}. "
                "A receive must have the size of its send."
            ) in message
            assert inbox.eq(7).all()
        recovers(rank, world)


def test_a_receive_of_another_size_names_both_and_writes_nothing():
    on_gloo(receives_another_size)


# The pipeline


def many_pieces(rank, world):
    """Sizes on both sides of what the first message carries, and of one piece and of several."""
    for place, size in itertools.product((dense, on_cpu), (16_384, 16_385, 131_072, 700_001)):
        note = f"{place} {size}"
        parts = [values(each, world, size) for each in range(world)]
        total, root = reduced("SUM", parts), world - 1
        whole, mine = place(parts[rank]), blank(place, size)
        reduce_scatter_single(mine, whole)
        check(mine, total[rank], note)
        dist.all_to_all_single(shuffled := blank(place, world, size), whole)
        check(shuffled, torch.stack([part[rank] for part in parts]), note)
        dist.reduce(whole, root)
        check(whole, total if rank == root else parts[rank], note)
        dist.broadcast(whole, root)
        check(whole, total, note)
        dist.all_gather(slots := [blank(place, size) for _ in parts], mine)
        check(slots, list(total), note)
        dist.all_reduce(mine)
        check(mine, total.sum(0), note)


def many_pieces_of_other_dtypes(rank, world):
    cases = [(torch.bfloat16, "PREMUL_SUM"), (torch.int8, "AVG"), (torch.complex128, "SUM")]
    for dtype, name in [*cases, (torch.float16, "MIN"), (torch.bool, "BXOR")]:
        count = 4 * MIB // dtype.itemsize + 1
        parts = [values(each, count, dtype=dtype) for each in range(world)]
        x = dense(parts[rank])
        dist.all_reduce(x, reduce_op(name, rank))
        check(x, reduced(name, parts), f"{dtype} {name}")
    for op in (Op.MIN, Op.MAX):
        x = torch.ones(MIB)
        x[rank::world] = torch.nan
        dist.all_reduce(x, op)
        assert x.isnan().all()


def uneven_lists_of_many_pieces(rank, world):
    sizes = [400_000, 0, 5, 140_000][:world]
    parts = [values(each, sum(sizes)) for each in range(world)]
    mine, pieces = blank(dense, sizes[rank]), list(dense(parts[rank]).split(sizes))
    dist.reduce_scatter(mine, pieces)
    dist.all_gather(pieces, mine)
    check(pieces, list(reduced("SUM", parts).split(sizes)))


def lists_that_overlap(rank, world):
    parts = [values(each, world, 200_000) for each in range(world)]
    for row in (rank, (rank + 1) % world):
        rows = list(on_cpu(parts[rank]))
        dist.reduce_scatter(rows[row], rows)
        dist.all_gather(rows, rows[row])
        check(rows, list(reduced("SUM", parts)))


@pytest.mark.parametrize(
    "case",
    [many_pieces, many_pieces_of_other_dtypes, uneven_lists_of_many_pieces, lists_that_overlap],
)
@pytest.mark.parametrize("world", [2, 3])
def test_results(world, case):
    on_gloo(case, world=world)


def test_results_on_memory_that_the_host_can_address():
    on_gloo(many_pieces, TENON_SIM_UNIFIED="1")


def extra_mebibytes(rank, world, device):
    whole, other = (torch.ones(16 * MIB, dtype=torch.bfloat16).to(device) for _ in range(2))
    rows, row = list(whole.chunk(world)), other.chunk(world)[0]
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    dist.all_reduce(whole)
    dist.all_reduce(whole.view(torch.int8), Op.AVG)
    dist.reduce(whole, 0, Op.MAX)
    dist.broadcast(whole, 1)
    all_gather_single(whole, row)
    dist.all_gather(rows, row)
    reduce_scatter_single(row, whole, reduce_op("PREMUL_SUM", rank))
    dist.reduce_scatter(row, rows)
    dist.all_to_all_single(other, whole)
    dist.gather(row, rows if rank == 0 else None, 0)
    dist.scatter(row, rows if rank == 0 else None, 0)
    torch.tenon.synchronize()
    return (status("VmHWM") - before) // 1024


@pytest.mark.parametrize("device", ["cpu", "tenon"])
def test_collectives_take_less_memory_than_a_copy_of_their_tensor(device):
    with ranks.Ranks(2, "sim1", **QUIET) as pair:
        extra = pair.run(extra_mebibytes, device)
    assert max(extra) < 20


def abandons_a_call(rank, world, folder):
    x, y = torch.full((MIB,), rank + 1.0), torch.full((MIB,), rank + 1.0)
    if rank == 0:
        dist.broadcast(x, 1, async_op=True)
        dist.irecv(y, 1)
        dist.group.WORLD.abort()
        (folder / "aborted").touch()
    else:
        await_file(folder / "aborted")
        failure_of(lambda: [dist.isend(y, 0), dist.broadcast(x, 1)])
    recovers(rank, world)
    assert x.eq(rank + 1).all()
    assert y.eq(rank + 1).all()


def test_abandoned_work_leaves_its_tensors_alone(tmp_path):
    on_gloo(abandons_a_call, tmp_path)


def repairs(rank, world):
    readings = []
    for _ in range(8):
        dist.irecv(torch.zeros(1), 1 - rank)
        if rank == 0:
            dist.all_reduce(torch.zeros(1), async_op=True)
        dist.barrier()
        dist.group.WORLD.abort()
        reinit_process_group()
        # The store's file is open for a moment whenever a watchdog looks at it.
        files = min(time.sleep(0.01) or len(os.listdir("/proc/self/fd")) for _ in range(5))
        readings.append((files, status("Threads")))
    works(rank, world)
    return readings


def test_repairs_leak_neither_descriptors_nor_threads():
    with ranks.Ranks(2, "sim1") as pair:
        for readings in pair.run(repairs):
            (files, threads), (last_files, last_threads) = readings[1], readings[-1]
            assert last_files <= files, readings
            assert last_threads < threads + 6, readings  # Idle workers linger for a while.


def policies(rank, world):
    tasks = [task for task in Path("/proc/self/task").iterdir() if task.exists()]
    loops = [task for task in tasks if (task / "comm").read_text() == "gloo_tcp_loop\n"]
    return os.sched_getscheduler(0), {os.sched_getscheduler(int(task.name)) for task in loops}


def test_gloos_network_threads_preempt_no_other():
    with ranks.Ranks(2, "sim1") as pair:
        assert pair.run(policies) == [(os.SCHED_OTHER, {os.SCHED_BATCH})] * 2


def starts_with(rank, world, store, settings):
    os.environ.update(settings)
    dist.init_process_group("tenon", f"file://{store}", rank=rank, world_size=world)
    uneven_lists_of_many_pieces(rank, world)
    receives_keep_their_order(rank, world)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "settings", [{"GLOO_SOCKET_IFNAME": "lo,lo"}, {"TORCH_GLOO_LAZY_INIT": "1"}]
)
def test_several_interfaces_and_lazy_connections_work(settings, tmp_path):
    with ranks.Ranks(2, "sim1", backend=None, **QUIET) as pair:
        pair.run(starts_with, tmp_path / "store", settings)


# Sends and receives


def messages_in_any_order(rank, world, count):
    """More small ones than a receiver keeps, so the later ones wait at their sender."""
    sizes = [0 if tag % 7 == 0 else 20_000 if tag % 50 == 1 else 300 for tag in range(count)]
    tags = random.Random(rank).sample(range(count), count)
    if rank != 0:
        sends = [dist.isend(torch.full((sizes[t],), t + rank / 4), 0, tag=t) for t in tags]
        dist.barrier()
        assert all(send.wait() for send in sends)
        return
    dist.barrier()
    for tag in tags:
        inboxes = {peer: torch.zeros(sizes[tag]) for peer in range(1, world)}
        dist.recv(inboxes[1], 1, tag=tag)
        assert dist.recv(inboxes[2], tag=tag) == 2
        assert all(inbox.eq(tag + peer / 4).all() for peer, inbox in inboxes.items()), tag


def test_messages_match_by_tag_and_sender_in_any_order():
    on_gloo(messages_in_any_order, 400, world=3)


def very_many_messages(rank, world, count):
    """In one batch, rank 0's in the opposite order of tags. Returns the threads that they took."""
    threads = []
    for tags in ([0] * count, range(count)):
        data = torch.arange(count) * rank
        pairs = list(zip(data.split(1), tags, strict=True))
        if rank == 0:
            pairs.sort(key=lambda pair: -pair[1])
        before, start = status("Threads"), dist.isend if rank else dist.irecv
        if rank == 0:
            dist.barrier()
        batch = dist.batch_isend_irecv([dist.P2POp(start, x, 1 - rank, tag=t) for x, t in pairs])
        threads.append(status("Threads") - before)
        if rank == 1:
            dist.barrier()
        assert all(work.wait() for work in batch)
        assert torch.equal(data, torch.arange(count))
    return max(threads)


def test_a_batch_of_very_many_messages_takes_few_threads():
    assert max(on_gloo(very_many_messages, 5000)) < 10


def receives_keep_their_order(rank, world):
    sizes, sources = [3, 50_000, 3, 3, 50_000, 3], [None, 1, 1, None, None, 1]
    for receives_first in (True, False):
        inboxes = [torch.zeros(size) for size in sizes]
        if (rank == 0) != receives_first:
            dist.barrier()
        if rank == 0:
            started = list(map(dist.irecv, inboxes, sources))
        else:
            started = [dist.isend(torch.full((size,), i + 1.0), 0) for i, size in enumerate(sizes)]
        if (rank == 0) == receives_first:
            dist.barrier()
        assert all(work.wait() for work in started)
        assert rank == 1 or all(inbox.eq(i + 1).all() for i, inbox in enumerate(inboxes))


def test_receives_match_in_the_order_in_which_they_were_posted():
    on_gloo(receives_keep_their_order)


def rank_2_leaves(rank, world, folder):
    """It sends, and its process ends with no farewell."""
    if rank == 2:
        dist.send(torch.ones(3), 0)
        (folder / "sent").touch()
        os._exit(0)
    await_file(folder / "sent")
    inbox = torch.zeros(3)
    if rank == 1:
        time.sleep(1)  # Rank 0 has then had time to take the exit for a failure.
        return dist.send(torch.full((3,), 2.0), 0, tag=1)
    assert dist.recv(inbox, tag=1) == 1
    dist.recv(inbox, 2)
    assert inbox.eq(1).all()
    return failure_of(lambda: dist.recv(inbox, 2))


def test_a_peer_that_has_left_fails_only_the_messages_that_need_it(tmp_path):
    with ranks.Ranks(3, "sim1", group_timeout=3600) as group:
        group.run(works)
        message = group.run(rank_2_leaves, tmp_path, ignoring=[2])[0]
    assert "the connection to rank 2 has closed" in message


def rank_1_is_killed(rank, world, wait):
    large = torch.ones(16 * MIB)
    actions = {
        "any source": lambda: dist.recv(large),
        "send": lambda: dist.send(large, 1),
        "transfer": lambda: [dist.recv(large, 1) for _ in range(10_000)],
        "collective": lambda: [dist.all_reduce(large) for _ in range(10_000)],
    }
    if rank == 0:
        return failure_of(actions[wait])
    signal.setitimer(signal.ITIMER_REAL, 0.3)  # Its default action ends the process.
    while wait == "transfer":
        dist.send(large, 0)
    return actions[wait]() if wait == "collective" else time.sleep(60)


@pytest.mark.parametrize("wait", ["any source", "send", "transfer", "collective"])
def test_a_dead_peer_is_noticed_wherever_its_transfer_had_got(wait):
    with ranks.Ranks(2, "sim1", group_timeout=3600) as pair:
        pair.run(works)
        message = pair.run(rank_1_is_killed, wait, ignoring=[1], timeout=60)[0]
    assert "the connection to rank 1 has closed" in message


def rank_2_freezes(rank, world):
    """It stops when it has announced a send, and most likely before it has written it."""
    x = torch.ones(3)
    if rank == 2:
        dist.send(x, 0)
        dist.isend(x, 0)
        os.kill(os.getpid(), signal.SIGSTOP)
    if rank == 0:
        dist.recv(x, 2)
        for size in (3, MIB) * 3:
            dist.isend(torch.ones(size), 2)
    for size in (3, MIB) * 10:
        x = torch.ones(size)
        for sender in (0, 1):
            dist.send(x, 1 - rank) if rank == sender else dist.recv(x, sender)


def test_a_frozen_peer_holds_up_no_other():
    with ranks.Ranks(3, "sim1", group_timeout=3600) as group:
        group.run(works)
        group.run(rank_2_freezes, ignoring=[2], timeout=60)


def destroys_at_once(rank, world):
    for _ in range(30):
        dist.destroy_process_group(dist.new_group())
    works(rank, world)


def test_a_rank_that_destroys_a_new_group_fails_no_peer_that_is_still_connecting():
    on_gloo(destroys_at_once, world=3)
