"""Groups that span machines, for which two network namespaces stand in.

A layout has a letter for each rank's machine. Machine "c" shares the namespace of "a", and has a
name of its own. Tensors are large, since small ones are left to Gloo.
"""

import contextlib
import itertools
import os
import re
import signal
import tempfile
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests import ranks
from tests.distributed import test_collectives, test_messages
from tests.distributed.training import assert_like_one_process, batch, loss_of, train, weights
from tests.distributed.trouble import failure_of, ones, recovers, set_timeout
from tests.distributed.values import (
    DTYPES,
    Op,
    all_gather_single,
    blank,
    call,
    check,
    dense,
    reduce_op,
    reduce_scatter_single,
    reduced,
    reductions_of,
    strided,
    values,
)
from tests.support import once
from tools import namespaces
from torch_tenon.distributed import transport

pytestmark = once

DRIVERS = ["host", "sim3"]
LARGE = 10_007  # A prime, so that no group divides it.
WAYS = [(dense, False), (strided, True)]


@pytest.fixture(scope="module")
def machines():
    if reason := namespaces.obstacle():
        pytest.skip(reason)
    with namespaces.two_machines() as pair:
        yield pair


def joins(rank, world, machines, layout, names, store):
    machines[layout[rank] == "b"].enter()
    if names or layout[rank] == "c":
        os.environ["TENON_MACHINE"] = (names or layout)[rank]
    torch.tenon.set_device(rank)
    with warnings.catch_warnings(record=True, action="always") as caught:
        dist.init_process_group("tenon", f"file://{store}", rank=rank, world_size=world)
    return transport(), [str(each.message) for each in caught]


@contextlib.contextmanager
def joined(machines, driver, layout, names=""):
    """Gives the ranks, and what `joins` has returned on all of them."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ranks.Ranks(len(layout), driver, backend=None, TENON_STAGING="quiet") as group,
    ):
        first, *others = group.run(joins, machines, layout, names, f"{folder}/store")
        assert all(each == first for each in others)
        yield group, first


@contextlib.contextmanager
def spread(machines, driver, layout="aabb"):
    with joined(machines, driver, layout) as (group, outcome):
        assert outcome == ("driver+gloo", [])
        yield group


# Results


def every_dtype_and_reduction(rank, world):
    for dtype in DTYPES:
        length = (32 << 10) // dtype.itemsize // world + 1
        parts = [values(each, world, length, dtype=dtype) for each in range(world)]
        for name in reductions_of(dtype):
            want, note, exact = reduced(name, parts), f"{dtype} {name}", name != "AVG"
            whole, mine = dense(parts[rank]), blank(dense, length, dtype=dtype)
            reduce_scatter_single(mine, whole, reduce_op(name, rank))
            check([mine, whole], [want[rank], parts[rank]], note, exact)
            dist.all_reduce(ragged := whole.flatten()[1:], reduce_op(name, rank))
            check(ragged, want.flatten()[1:], note, exact)
        everyone = blank(dense, world, length, dtype=dtype)
        all_gather_single(everyone, dense(parts[rank][0]))
        check(everyone, torch.stack(parts)[:, 0], dtype)


def sixteen_bit_sums_round_once(rank, world):
    for dtype, large in [(torch.bfloat16, 256), (torch.float16, 2048)]:
        # Each rank has the large value somewhere. Rounding its machine's sum would lose a one.
        holder = torch.arange(world * LARGE + 1) % world
        parts = [torch.where(holder == each, large, 1).to(dtype) for each in range(world)]
        whole, mine = dense(parts[rank]), blank(dense, LARGE, dtype=dtype)
        reduce_scatter_single(mine, whole[:-1])
        dist.all_reduce(whole)
        want = reduced("SUM", parts)
        check([whole, mine], [want, want[:-1].chunk(world)[rank]], dtype)
    near_the_limit = torch.full((2 * LARGE,), 60000.0, dtype=torch.float16)
    dist.all_reduce(x := dense(near_the_limit), Op.AVG)
    check(x, near_the_limit)


def all_ranks_get_the_same_bits(rank, world):
    for dtype in (torch.float32, torch.bfloat16):
        parts = torch.randn(world, 2 * LARGE).to(dtype)
        sums = [dense(parts[rank]) for _ in range(2)]
        for each in sums:
            dist.all_reduce(each)
        check(sums[0], parts.double().sum(0).to(dtype), exact=False)
        dist.broadcast(first := sums[0].cpu(), 0)
        check(sums, [first] * 2)


def extremes_keep_nan(rank, world):
    for op in (Op.MIN, Op.MAX):
        x = dense(torch.where(torch.arange(LARGE) % world == rank, torch.nan, 1))
        dist.all_reduce(x, op)
        assert x.cpu().isnan().all(), op


def shards_of_several_slices(rank, world):
    ramp = torch.arange(world * (2**19 + LARGE) + 1, dtype=torch.float64) % 1021
    dist.all_reduce(x := dense(ramp * (rank + 1)))
    assert torch.equal(x.cpu(), ramp * (world * (world + 1) // 2))


def every_root(rank, world):
    parts = [values(each, LARGE) for each in range(world)]
    for (place, later), root in itertools.product(WAYS, range(world)):
        call(dist.reduce, x := place(parts[rank]), root, asynchronously=later)
        check(x, reduced("SUM", parts) if rank == root else parts[rank], place)
        call(dist.broadcast, x := place(parts[rank]), root, asynchronously=later)
        check(x, parts[root], place)


def lists_even_and_uneven(rank, world):
    for (place, later), step in itertools.product(WAYS, (0, 1000)):
        sizes = [LARGE - step * each for each in range(world)]
        parts = [values(each, sum(sizes)) for each in range(world)]
        mine, slots = blank(place, sizes[rank]), [blank(place, size) for size in sizes]
        if step == 0 and rank % 2:  # Its peers pass lists.
            call(reduce_scatter_single, mine, whole := place(parts[rank]), asynchronously=later)
            call(all_gather_single, whole, mine, asynchronously=later)
            slots = whole.split(sizes)
        else:
            pieces = [place(piece) for piece in parts[rank].split(sizes)]
            call(dist.reduce_scatter, mine, pieces, asynchronously=later)
            call(dist.all_gather, slots, mine, asynchronously=later)
        check(slots, list(reduced("SUM", parts).split(sizes)), f"{place} {sizes}")


def side_streams(rank, world):
    parts = [values(each, LARGE) for each in range(world)]
    given = dense(parts[rank])
    for later in (False, True) * 3:
        maker, user = torch.tenon.Stream(), torch.tenon.Stream()
        with torch.tenon.stream(maker):
            work = dist.all_reduce(x := given.clone(), async_op=later)
        with torch.tenon.stream(user):
            work.wait() if later else user.wait_stream(maker)
            check(x.clone(), reduced("SUM", parts))


def asynchronous_calls_wait_for_no_peer(rank, world):
    """The other ranks start only once rank 0 says that all its calls have returned."""
    parts = [values(each, world, LARGE) for each in range(world)]
    whole, mine, go = dense(parts[rank]), blank(dense, LARGE), torch.zeros(1)
    if rank != 0:
        dist.broadcast(go, 0)
    works = [
        dist.all_reduce(whole, async_op=True),
        reduce_scatter_single(mine, whole, Op.MAX, async_op=True),
        all_gather_single(whole, mine, async_op=True),
        dist.broadcast(mine, world - 1, async_op=True),
    ]
    if rank == 0:
        assert not any(work.is_completed() for work in works)
        dist.broadcast(go, 0)
    works[-1].wait()
    check([whole, mine], [reduced("SUM", parts), reduced("SUM", parts)[-1]])


def tensors_on_other_devices(rank, world):
    """The first call moves the group to its device, and the second has to be copied there."""
    group, parts = dist.new_group(), [values(each, LARGE) for each in range(world)]
    for shift, later in [(1, True), (0, False)]:
        x = parts[rank].to(f"tenon:{(rank + shift) % world}")
        call(dist.all_reduce, x, group=group, asynchronously=later)
        check(x, reduced("SUM", parts))
    assert transport(group) == "driver+gloo"
    dist.destroy_process_group(group)


def subgroups(rank, world, layout):
    for members in ([0, 1], [1, 2], [1, 2, 3], [0, 2, 3]):
        with warnings.catch_warnings(action="ignore"):
            group = dist.new_group(members)
        if rank not in members:
            continue
        homes = [layout[each] for each in members]
        if len({home == "b" for home in homes}) == 1:
            assert transport(group) == "driver"
        else:
            assert transport(group) == ("gloo" if len(set(homes)) == len(homes) else "driver+gloo")
        dist.all_reduce(x := dense(values(rank, LARGE)), group=group)
        check(x, reduced("SUM", [values(each, LARGE) for each in members]))
        dist.broadcast(x := dense(values(rank, LARGE)), members[-1], group=group)
        check(x, values(members[-1], LARGE))
        dist.destroy_process_group(group)


@pytest.fixture(
    scope="module",
    params=[
        ("host", "aabb"),
        ("host", "abbbca"),
        ("sim3", "aabba"),
        pytest.param(("sim3", "aabb"), marks=pytest.mark.sweep),
        pytest.param(("sim3", "abbbca"), marks=pytest.mark.sweep),
        pytest.param(("unified", "abaa"), marks=pytest.mark.sweep),
    ],
    ids="-".join,
)
def laid_out(machines, request):
    with spread(machines, *request.param) as group:
        yield group, request.param[1]


@pytest.mark.parametrize(
    "case",
    [
        every_dtype_and_reduction,
        sixteen_bit_sums_round_once,
        all_ranks_get_the_same_bits,
        extremes_keep_nan,
        shards_of_several_slices,
        every_root,
        lists_even_and_uneven,
        side_streams,
        asynchronous_calls_wait_for_no_peer,
        tensors_on_other_devices,
        test_collectives.results_that_overlap_their_inputs,
        test_collectives.gather_and_scatter,
        test_collectives.all_to_all,
        test_collectives.objects,
        test_collectives.futures,
        test_messages.around_a_ring,
        test_messages.from_any_source,
        test_messages.groups_used_in_opposite_orders,
    ],
)
def test_results(laid_out, case):
    laid_out[0].run(case)


def test_each_subgroup_gets_the_transport_that_suits_it(laid_out):
    group, layout = laid_out
    group.run(subgroups, layout)


@pytest.mark.parametrize("driver", DRIVERS)
def test_gloo_serves_the_group_if_the_driver_declines_a_machine(machines, driver):
    """Ranks 1 to 3 claim one machine. The driver knows them as 0 to 2."""
    with joined(machines, driver, "aabb", names="xyyy") as (group, (served_by, [warning])):
        group.run(every_root)
    assert served_by == "gloo"
    assert re.match("Gloo will serve group 0 .* offered rank 1, rank 2, rank 3 as one", warning)
    assert re.search("[Rr]ank 2 cannot (share memory with|reach) rank 1", warning)


# Traffic


def traffic(machines, action):
    """The bytes that each machine sends. Calls on the CPU keep the ranks out of the readings."""
    readings = []
    for each in (lambda: None, action):
        each()
        torch.tenon.synchronize()
        dist.all_reduce(torch.zeros(1))
        readings.append(torch.tensor([machine.bytes_sent() for machine in machines]))
        dist.all_reduce(torch.zeros(1))
    return readings[1] - readings[0]


def assert_sent(got, want, note=""):
    """Headers and acknowledgements add a little."""
    for sent, least in zip(got.tolist(), want, strict=True):
        assert least <= sent <= least + 0.1 * max(want), f"{note}: sent {got}, but needs {want}"


def each_shard_crosses_once(rank, world, machines, layout):
    whole, mine = ones(world << 18), ones(1 << 18)
    halves = whole.bfloat16()
    own = [layout.count(name) * mine.nbytes for name in "ab"]
    cases = {
        "all_gather": (lambda: all_gather_single(whole, mine), own),
        "of a list": (lambda: dist.all_gather(list(whole.chunk(world)), mine), own),
        "reduce_scatter": (lambda: reduce_scatter_single(mine, whole, Op.AVG), own[::-1]),
        "all_reduce": (lambda: dist.all_reduce(whole), [whole.nbytes] * 2),
        # Its partial sums are float32.
        "bfloat16": (lambda: dist.all_reduce(halves), [whole.nbytes - each // 2 for each in own]),
        "broadcast": (lambda: dist.broadcast(whole, 0), [whole.nbytes, 0]),
    }
    for name, (action, want) in cases.items():
        assert_sent(traffic(machines, action), want, name)


@pytest.mark.parametrize(("driver", "layout"), [("host", "abaab"), ("sim3", "aaba")])
def test_shards_and_partial_results_cross_the_link_once(machines, driver, layout):
    with spread(machines, driver, layout) as group:
        group.run(each_shard_crosses_once, machines, layout)


def wide_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 1024), nn.Linear(1024, 256))


def trains_with_fsdp(rank, world, machines):
    model, mesh = wide_model(), init_device_mesh("tenon", (world,))
    half = sum(each.nbytes for each in model.parameters()) // 2
    for module in (model[2], model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    trained = weights(train(model, rank, world))
    inputs, losses = dense(batch(0)), []
    forward = traffic(machines, lambda: losses.append(loss_of(model(inputs))))
    assert_sent(forward, [half] * 2, "the forward pass gathers the weights")
    backward = traffic(machines, losses[0].backward)
    assert_sent(backward, [2 * half] * 2, "the backward pass gathers them, and reduces gradients")
    return trained


@pytest.mark.parametrize("driver", DRIVERS)
def test_in_an_fsdp_step_each_shard_crosses_the_link_once(machines, driver):
    with spread(machines, driver) as group:
        assert_like_one_process(group.run(trains_with_fsdp, machines), wide_model)


# Faults. Rank 3 is rank 1 to its driver.


def large_sum():
    dist.all_reduce(ones(LARGE))


def recovers_whole(rank, world):
    recovers(rank, world)
    assert transport() == "driver+gloo"
    dist.all_reduce(x := dense(values(rank, LARGE)))
    check(x, reduced("SUM", [values(each, LARGE) for each in range(world)]))


MISMATCHES = {
    "of 20014 float32": lambda: dist.all_reduce(ones(2 * LARGE)),
    "of 4 float32": lambda: dist.all_reduce(ones(4)),
    "with MAX": lambda: dist.all_reduce(ones(LARGE), Op.MAX),
    "all_gather": lambda: all_gather_single(ones(4 * LARGE), ones(LARGE)),
    "reduce_scatter": lambda: reduce_scatter_single(ones(LARGE), ones(4 * LARGE)),
    "from rank 2": lambda: dist.broadcast(ones(LARGE), 2),
}


def rank_3_disagrees(rank, world):
    for side, action in MISMATCHES.items():
        message = failure_of(action if rank == 3 else large_sum)
        assert re.search(f"rank 0 called all_reduce.*, but rank 3 called .*{side}", message), (
            message
        )
        recovers_whole(rank, world)


def rank_3_stalls(rank, world):
    set_timeout(1.5)
    if rank != 3:
        message = failure_of(large_sum)
        assert "on group 0: no word from rank 3: timed out after 1.5 s" in message, message


def rank_3_gives_up(rank, world, way):
    """With a call pending, and before its peers have made theirs."""
    group = dist.new_group()
    dist.all_reduce(ones(LARGE), group=group)
    dist.barrier()
    if rank == 3:
        work = dist.all_reduce(ones(LARGE), group=group, async_op=True)
        group.abort() if way == "aborted" else dist.destroy_process_group(group)
        assert f"was {way} on rank 3" in failure_of(work.wait)
    dist.barrier()
    if rank != 3:
        message = failure_of(lambda: dist.all_reduce(ones(LARGE), group=group))
        assert re.search("all_reduce #2 on group .*rank 3", message), message
    if rank != 3 or way == "aborted":
        dist.destroy_process_group(group)


def rank_3_dies_at_work(rank, world):
    if rank == 3:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
    x, start = ones(1 << 20), time.monotonic()
    while (message := failure_of(lambda: dist.all_reduce(x, Op.MAX))) == "no exception":
        assert time.monotonic() - start < 60
    return message


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_rank_at_fault_is_named_as_the_group_knows_it(machines, driver):
    with spread(machines, driver) as group:
        group.run(rank_3_disagrees)
        group.run(rank_3_stalls)
        group.run(recovers_whole)
        for way in ("aborted", "destroyed"):
            group.run(rank_3_gives_up, way, timeout=60)
        for message in group.run(rank_3_dies_at_work, ignoring=[3], timeout=60)[:3]:
            assert re.search(r"all_reduce #\d+ on group 0: .*rank 3\b", message), message
            assert "rank 1 has exited" not in message


def rank_3_fails_in_its_driver(rank, world, kind, nth, later):
    x, calls = ones(2 * LARGE).bfloat16(), torch.empty((), dtype=torch.int64, device="tenon")
    if rank == 3:
        torch.ops.sim._inject_fault(kind, nth, 1, calls)

    def twice():
        """A peer may finish the call that fails on rank 3, but never with a wrong result."""
        call(dist.all_reduce, x, asynchronously=later)
        check(x, torch.full((2 * LARGE,), 4.0).bfloat16())
        dist.barrier()

    message = failure_of(twice)
    assert f"injected {kind} fault" in message, message
    assert rank == 3 or "rank 3 has left" in message, message
    recovers_whole(rank, world)


@pytest.mark.parametrize(
    "points",
    [
        [("collective", 1, False), ("collective", 4, True), ("kernel", 1, True)],
        pytest.param(
            [*itertools.product(("collective", "kernel", "copy"), (1, 2, 3, 4), (False, True))],
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["some", "all"],
)
def test_a_failure_within_a_machine_reaches_every_rank(machines, points):
    with spread(machines, "sim3") as group:
        for point in points:
            group.run(rank_3_fails_in_its_driver, *point)
