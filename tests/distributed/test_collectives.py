"""Every collective, against the CPU's arithmetic. The sim driver runs with its random delays."""

import itertools
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests import ranks
from tests.distributed.values import (
    DTYPES,
    PLACES,
    UNSIGNED,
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

pytestmark = once

WAYS = list(itertools.product(PLACES, (False, True)))


def every_dtype_and_reduction(rank, world):
    for dtype in DTYPES:
        parts = [values(each, world, 5, dtype=dtype) for each in range(world)]
        for name in reductions_of(dtype):
            want, note, exact = reduced(name, parts), f"{dtype} {name}", name != "AVG"
            whole, mine = dense(parts[rank]), blank(dense, 5, dtype=dtype)
            reduce_scatter_single(mine, whole, reduce_op(name, rank))
            check(mine, want[rank], note, exact)
            check(whole, parts[rank], note)
            dist.all_reduce(whole, reduce_op(name, rank))
            check(whole, want, note, exact)
        everyone = blank(dense, world, world, 5, dtype=dtype)
        all_gather_single(everyone, dense(parts[rank]))
        check(everyone, torch.stack(parts), dtype)
        last = dense(parts[rank])
        dist.broadcast(last, world - 1)
        check(last, parts[-1], dtype)


def unsigned_values_past_the_sign_bit(rank, world):
    for dtype in UNSIGNED:
        rows = [[torch.iinfo(dtype).max - r if r % 2 else r, r + 1] for r in range(world)]
        for op, pick in [(Op.MIN, min), (Op.MAX, max)]:
            x = dense(torch.tensor(rows[rank], dtype=dtype))
            dist.all_reduce(x, op)
            assert x.cpu().tolist() == [pick(column) for column in zip(*rows, strict=True)]


def extremes_keep_nan(rank, world):
    for place, op in itertools.product(PLACES, (Op.MIN, Op.MAX)):
        x = place(torch.ones(world).index_fill(0, torch.tensor(rank), torch.nan))
        dist.all_reduce(x, op)
        assert x.cpu().isnan().all(), f"{place} {op}"


def sixteen_bit_sums_round_once(rank, world):
    for dtype, large in [(torch.bfloat16, 256), (torch.float16, 2048)]:
        # Adding the ones one at a time would lose each of them.
        parts = [torch.full((world * 3,), large if r == 0 else 1.0).to(dtype) for r in range(world)]
        whole, mine = dense(parts[rank]), blank(dense, 3, dtype=dtype)
        reduce_scatter_single(mine, whole)
        dist.all_reduce(whole)
        check([whole, mine], [reduced("SUM", parts), reduced("SUM", parts)[:3]])
    near_the_limit = dense(torch.full((4,), 60000.0, dtype=torch.float16))
    dist.all_reduce(near_the_limit, Op.AVG)
    check(near_the_limit, torch.full((4,), 60000.0, dtype=torch.float16))


def averages_of_many_sizes(rank, world):
    sizes = [(), (0,), (1,), (3,), (8,), (29,), (32,), (33,), (1025,), (70001,)]
    for dtype, shape in itertools.product((torch.float32, torch.bfloat16), sizes):
        base = values(0, *shape, dtype=dtype)
        x = dense(base + 2 * rank)
        dist.all_reduce(x, Op.AVG)
        check(x, base + (world - 1), f"{dtype} {shape}")


def reduce_and_broadcast(rank, world):
    parts = [values(each, 3, 4) for each in range(world)]
    for (place, later), root in itertools.product(WAYS, {0, world - 1}):
        x = place(parts[rank])
        call(dist.all_reduce, x, Op.MAX, asynchronously=later)
        check(x, reduced("MAX", parts), place)
        x = place(parts[rank])
        call(dist.reduce, x, root, asynchronously=later)
        check(x, reduced("SUM", parts) if rank == root else parts[rank], place)
        x = place(parts[rank])
        call(dist.broadcast, x, root, asynchronously=later)
        check(x, parts[root], place)


def gather_and_scatter(rank, world):
    for (place, later), root, size in itertools.product(WAYS, {0, world - 1}, (0, 3)):
        parts = [values(each, size, 2) for each in range(world)]
        slots = [blank(place, size, 2) for _ in parts] if rank == root else None
        call(dist.gather, place(parts[rank]), slots, root, asynchronously=later)
        check(slots or [], parts if rank == root else [], place)
        mine = blank(place, size, 2)
        call(dist.scatter, mine, slots, root, asynchronously=later)
        check(mine, parts[rank], place)


def gathers_and_scatters_among_all(rank, world):
    """Even, empty and uneven, as lists and as single tensors."""
    for (place, later), sizes in itertools.product(WAYS, ([3] * 4, [0] * 4, [2, 0, 5, 1])):
        sizes, note = sizes[:world], f"{place} {sizes}"
        parts = [values(each, sum(sizes), 2) for each in range(world)]
        want = reduced("SUM", parts)
        mine, slots = blank(place, sizes[rank], 2), [blank(place, size, 2) for size in sizes]
        pieces = [place(piece) for piece in parts[rank].split(sizes)]
        call(dist.reduce_scatter, mine, pieces, asynchronously=later)
        call(dist.all_gather, slots, mine, asynchronously=later)
        check(slots, list(want.split(sizes)), note)
        if len(set(sizes)) == 1:
            mine, whole = blank(place, sizes[rank], 2), place(parts[rank])
            call(reduce_scatter_single, mine, whole, asynchronously=later)
            call(all_gather_single, whole, mine, asynchronously=later)
            check(whole, want, note)


def all_to_all(rank, world):
    for (place, later), even in itertools.product(WAYS, (True, False)):

        def part(sender, receiver, even=even):
            return values(10 * sender + receiver, 2 if even else (sender + 2 * receiver) % 3, 3)

        sent = [part(rank, peer) for peer in range(world)]
        want = [part(peer, rank) for peer in range(world)]
        slots = [blank(place, *each.shape) for each in want]
        call(dist.all_to_all, slots, [place(each) for each in sent], asynchronously=later)
        check(slots, want, place)
        whole = blank(place, *torch.cat(want).shape)
        splits = [] if even else [list(map(len, want)), list(map(len, sent))]
        call(dist.all_to_all_single, whole, place(torch.cat(sent)), *splits, asynchronously=later)
        check(whole, torch.cat(want), place)


def results_that_overlap_their_inputs(rank, world):
    parts = [values(each, world, 5000) for each in range(world)]
    for row in (rank, (rank + 1) % world):
        whole = dense(parts[rank])
        reduce_scatter_single(whole[row], whole)
        check(whole[row], reduced("SUM", parts)[rank])
        all_gather_single(whole, whole[row])
        check(whole, reduced("SUM", parts))
    for splits in (None, [1] * world):
        whole = dense(parts[rank])
        dist.all_to_all_single(whole, whole, splits, splits)
        check(whole, torch.stack([part[rank] for part in parts]))


def layouts_that_differ_between_ranks(rank, world):
    parts = [values(each, 4, 3) for each in range(world)]
    x = dense(parts[rank].t().contiguous()).t() if rank % 2 == 0 else dense(parts[rank])
    dist.all_reduce(x, async_op=rank == 0)
    torch.tenon.synchronize()
    check(x, reduced("SUM", parts))
    x = dense(parts[0][0]).expand(4, 3) if rank == 0 else blank(strided, 4, 3)
    dist.broadcast(x, 0)
    check(x, parts[0][0].expand(4, 3))


def long_tensors_that_each_rank_aligns_differently(rank, world):
    ramp = torch.arange(2.0**19) % 1021
    for offset in (world - rank, rank):
        x = torch.empty(len(ramp) + offset, device="tenon")[offset:].copy_(ramp * (rank + 1))
        dist.all_reduce(x)
        assert torch.equal(x.cpu(), ramp * (world * (world + 1) // 2))


def coalesced_and_older_forms(rank, world):
    shapes = [(world, 3), (world, 0), (2 * world,)]
    parts = [[values(each, *shape) for each in range(world)] for shape in shapes]
    sums = [reduced("SUM", each) for each in parts]
    for place in PLACES:
        wholes = [place(each[rank]) for each in parts]
        mine = [blank(place, *want.chunk(world)[0].shape) for want in sums]
        with dist._coalescing_manager():
            for part, whole in zip(mine, wholes, strict=True):
                reduce_scatter_single(part, whole)
        with dist._coalescing_manager(device=wholes[0].device, async_ops=True) as batch:
            for part, whole in zip(mine, wholes, strict=True):
                all_gather_single(whole, part)
        batch.wait()
        check(wholes, sums, place)

        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            wholes = [place(each[rank]) for each in parts]
            slots = [[blank(place, *shape) for shape in shapes] for _ in range(world)]
            dist.all_gather_coalesced(slots, wholes)
            check(slots, [list(each) for each in zip(*parts, strict=True)], place)
            check(dist.all_reduce_coalesced(wholes, async_op=True).wait(), sums, place)
            dist._reduce_scatter_base(mine[0], wholes[0])
            dist._all_gather_base(wholes[0], mine[0])
            check(wholes[0], sums[0] * world, place)


def functional_collectives(rank, world):
    parts, group = [values(each, world, 3) for each in range(world)], dist.group.WORLD
    x = dense(parts[rank])
    form = "single" if hasattr(functional, "all_gather_single") else "tensor"
    results = [
        functional.all_reduce(x, "sum", group),
        getattr(functional, f"all_gather_{form}")(x, 0, group),
        getattr(functional, f"reduce_scatter_{form}")(x, "max", 0, group),
        functional.all_to_all_single(x, None, None, group),
        functional.broadcast(x, 0, group),
    ]
    want = [
        reduced("SUM", parts),
        torch.cat(parts),
        reduced("MAX", parts)[rank : rank + 1],
        torch.stack([part[rank] for part in parts]),
        parts[0],
    ]
    check([result.wait() for result in results], want)


def objects(rank, world):
    plans = [{"rank": each, "keys": ["layer"] * (1 + 300 * each)} for each in range(world)]
    everyone = [None] * world
    dist.all_gather_object(everyone, plans[rank])
    assert everyone == plans
    for root in {0, world - 1}:
        gathered, reply = [None] * world if rank == root else None, [None]
        dist.gather_object(plans[rank], gathered, dst=root)
        assert gathered == (plans if rank == root else None)
        dist.scatter_object_list(reply, gathered, src=root)
        assert reply == [plans[rank]]
        dist.broadcast_object_list(reply, src=root, device=torch.device("tenon"))
        assert reply == [plans[root]]


def sparse_sums(rank, world):
    parts = [values(each, 6, 2) * (torch.arange(6) % (each + 2) == 0)[:, None] for each in range(4)]
    x = parts[rank].to_sparse(1)
    dist.all_reduce(x)
    check(x.to_dense(), reduced("SUM", parts[:world]))


def futures(rank, world):
    """A callback may start another collective, and wait for it."""
    parts = [values(each, 7) for each in range(world)]

    def again(future):
        doubled = future.value()[0] * 2
        return dist.all_reduce(doubled, async_op=True).get_future().wait()[0]

    for place in PLACES:
        work = dist.all_reduce(place(parts[rank]), async_op=True)
        check(work.get_future().then(again).wait(), reduced("SUM", parts) * 2 * world, place)
        dist.barrier()
        assert work.is_completed()
        check(work.result(), [reduced("SUM", parts)], place)


def collectives_in_callbacks_keep_their_place(rank, world):
    """Rank 0 makes its later call before its callback can run, and the others after."""
    for place in PLACES:
        first, inner, last = (place(torch.full((4,), value)) for value in (1.0, 10.0, 100.0))

        def callback(_, inner=inner):
            dist.all_reduce(inner, async_op=True).wait()
            torch.tenon.current_stream().synchronize()

        time.sleep(0.03 if rank else 0)
        done = dist.all_reduce(first, async_op=True).get_future().then(callback)
        if rank:
            done.wait()
        dist.all_reduce(last, async_op=True).wait()
        done.wait()
        check([inner, last], [torch.full((4,), value * world) for value in (10.0, 100.0)], place)


def asynchronous_calls_follow_one_another(rank, world):
    """As on NCCL's stream, each reads what the one before wrote, with no wait between them."""
    parts = [values(each, world, 4) for each in range(world)]
    for place in PLACES:
        whole, mine = place(parts[rank]), blank(dense if place is strided else place, 4)
        dist.all_reduce(whole, async_op=True)
        reduce_scatter_single(mine, whole, Op.AVG, async_op=True)
        dist.all_reduce(mine, async_op=True)
        all_gather_single(whole, mine)
        check(whole, reduced("SUM", parts).sum(0).expand(world, 4), place)


def inputs_freed_during_the_call(rank, world):
    parts = [values(each, 1000) for each in range(world)]
    for place in (dense, strided):
        given, whole = place(parts[rank]), blank(place, world, 1000)
        work = all_gather_single(whole, given, async_op=True)
        size = given.untyped_storage().nbytes() // 4
        given.untyped_storage().resize_(0)
        successors = [torch.full((size,), 9.0, device="tenon") for _ in range(4)]
        work.wait()
        check(whole, torch.stack(parts), place)
        check(successors, [torch.full((size,), 9.0)] * 4)


def side_streams(rank, world):
    parts = [values(each, 2000) for each in range(world)]
    given = dense(parts[rank])
    for later in (False, True) * 5:
        maker, user = torch.tenon.Stream(), torch.tenon.Stream()
        with torch.tenon.stream(maker):
            x = given.clone()
            work = dist.all_reduce(x, async_op=later)
        with torch.tenon.stream(user):
            work.wait() if later else user.wait_stream(maker)
            check(x.clone(), reduced("SUM", parts))


def tensors_on_another_device(rank, world):
    other = torch.device("tenon", (rank + 1) % torch.tenon.device_count())
    parts = [values(each, 9) for each in range(world)]
    for later in (False, True):
        x = parts[rank].to(other)
        call(dist.all_reduce, x, asynchronously=later)
        check(x, reduced("SUM", parts))


def parameters_and_inference_tensors(rank, world):
    parameter = torch.nn.Parameter(strided(values(rank, 5)))
    dist.broadcast(parameter, 0)
    check(parameter.detach(), values(0, 5))
    assert parameter.is_leaf
    with torch.inference_mode():
        x = strided(values(rank, 5))
        dist.broadcast(x, 0, async_op=True).wait()
    check(x, values(0, 5))


def subgroups(rank, world):
    for members in (list(range(0, world, 2)), list(range(world // 2, world))):
        group = dist.new_group(members)
        if rank in members:
            x = dense(values(rank, 6))
            dist.all_reduce(x, group=group)
            check(x, reduced("SUM", [values(each, 6) for each in members]))
            x = dense(values(rank, 6))
            dist.broadcast(x, members[-1], group=group)
            check(x, values(members[-1], 6))
            dist.destroy_process_group(group)


@pytest.mark.parametrize(
    "case",
    [
        every_dtype_and_reduction,
        unsigned_values_past_the_sign_bit,
        extremes_keep_nan,
        sixteen_bit_sums_round_once,
        averages_of_many_sizes,
        reduce_and_broadcast,
        gather_and_scatter,
        gathers_and_scatters_among_all,
        all_to_all,
        results_that_overlap_their_inputs,
        layouts_that_differ_between_ranks,
        long_tensors_that_each_rank_aligns_differently,
        coalesced_and_older_forms,
        functional_collectives,
        objects,
        sparse_sums,
        futures,
        collectives_in_callbacks_keep_their_place,
        asynchronous_calls_follow_one_another,
        inputs_freed_during_the_call,
        side_streams,
        tensors_on_another_device,
        parameters_and_inference_tensors,
        subgroups,
    ],
)
def test_results(on_ranks, case):
    on_ranks(case)


def rounded_sums(rank, world):
    results = []
    for dtype, size in itertools.product((torch.float32, torch.bfloat16), (100, 100_000)):
        x = dense(torch.randn(size, generator=torch.Generator().manual_seed(rank)).to(dtype))
        dist.all_reduce(x)
        results.append(x.cpu())
    return results


def test_all_ranks_get_the_same_bits_every_time(on_ranks):
    results = on_ranks(rounded_sums) + on_ranks(rounded_sums)
    for each in results:
        check(each, results[0])


def megabytes_at_odd_addresses(rank, world):
    """Long enough for the host driver to share among threads, and to copy past the cache."""
    length = 1_500_007

    def values(of, count=world * length):
        return torch.randint(50, (count,), generator=torch.Generator().manual_seed(of)).half()

    def odd(tensor):
        return torch.cat([tensor[: rank + 1], tensor]).to("tenon")[rank + 1 :]

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    everyones = [values(of) for of in range(world)]
    mine, part = everyones[rank], slice(rank * length, (rank + 1) * length)
    total = sum(each.double() for each in everyones).half()
    # The driver tries ordinary stores three times, and then non-temporal ones.
    for _ in range(4):
        mine, total, everyones = mine + 1, total + world, [each + 1 for each in everyones]
        out = odd(mine)
        dist.all_reduce(out)
        assert torch.equal(out.cpu(), total)
        dist.all_to_all_single(out, odd(mine))
        assert torch.equal(out.cpu(), torch.cat([each[part] for each in everyones]))
        all_gather_single(out, odd(mine[:length]))
        assert torch.equal(out.cpu(), torch.cat([each[:length] for each in everyones]))
        reduce_scatter_single(out[:length], odd(mine))
        assert torch.equal(out[:length].cpu(), total[part])
        dist.broadcast(out := odd(mine), 1)
        assert torch.equal(out.cpu(), everyones[1])
    torch.set_num_threads(threads)


@pytest.mark.parametrize("settings", [{}, {"TENON_HOST_SINGLE_COPY": "0"}], ids=str)
def test_long_collectives_on_the_host_driver(settings):
    ranks.run(megabytes_at_odd_addresses, driver="host", world=3, **settings)
