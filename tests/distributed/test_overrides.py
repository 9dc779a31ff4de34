"""Each override gives its gain, and with its patch reverted does not."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from tests import ranks
from tests.support import once, put, ramp
from torch_tenon import patches
from torch_tenon.distributed import recent_collectives

pytestmark = once
# Shared memory, a communicator with only the required features, and Gloo.
transports = pytest.mark.parametrize("driver", ["host", "sim3", "sim1"])


def outcome(rank, world, body, *args):
    """The body's result, or its error as text."""
    try:
        return body(rank, world, *args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def without(rank, world, patch, body, *args):
    with patches.disabled(patch):
        return outcome(rank, world, body, *args)


def without_and_leave(rank, world, *args):
    """Leaving frees a peer that waits for a rank which has raised."""
    result = without(rank, world, *args)
    with contextlib.suppress(RuntimeError):
        dist.destroy_process_group()
    return result


def on_stock(patch, body, *args):
    """On ranks of their own, since stock may leave the group broken."""
    with ranks.Ranks(2, "host", group_timeout=30) as pool:
        return pool.run(without_and_leave, patch, body, *args)


# ---- gather

SHAPES = [(2, 3), (0,), ()]


def gather_shapes(rank, world, shapes, slot_shapes, device="tenon", how="sync"):
    sent = (ramp(*shapes[rank]) + 10 * rank).to(device)
    slots = [torch.zeros(shape, device=device) for shape in slot_shapes] if rank == 1 else None
    work = dist.gather(sent, slots, dst=1, async_op=how != "sync")
    if how != "sync":
        (work if how == "work" else work.get_future()).wait()
    return slots and [slot.tolist() for slot in slots]


@transports
@pytest.mark.parametrize("how", ["sync", "work", "future"])
@pytest.mark.parametrize("device", ["tenon", "cpu"])
@pytest.mark.parametrize("shapes", [SHAPES, [(2,)] * 3], ids=["uneven", "even"])
def test_gather_takes_any_shapes(driver, shapes, device, how):
    want = [(ramp(*shape) + 10 * rank).tolist() for rank, shape in enumerate(shapes)]
    got = ranks.run(gather_shapes, shapes, shapes, device, how, world=3, driver=driver)
    assert got == [None, want, None]


@transports
@pytest.mark.parametrize(
    ("slots", "how", "message"),
    [
        ([(3, 2), (0,), ()], "sync", r"rank 0 sends float32 \[2, 3\].*\[0\] on rank 1.*\[3, 2\]"),
        ([(3, 2), (0,), ()], "work", r"rank 0 sends float32 \[2, 3\].*\[0\] on rank 1.*\[3, 2\]"),
        ([(2, 3), (0,), (5,)], "sync", r"rank 2 sends float32 \[\].*is float32 \[5\]"),
        (SHAPES[:2], "sync", "rank 1 passed a gather_list of length 2. The root, rank 1, must"),
    ],
)
def test_a_wrong_slot_raises_on_every_rank_and_spares_the_group(driver, slots, how, message):
    errors = ranks.run(outcome, gather_shapes, SHAPES, slots, "tenon", how, world=3, driver=driver)
    assert len(set(errors)) == 1
    assert re.match(f"ValueError: gather on group .*{message}", errors[0])
    assert ranks.run(gather_shapes, SHAPES, SHAPES, world=3, driver=driver)[1][2] == 21


def gather_into_a_small_slot(rank, world):
    """The barrier meets the data, which is on its way when the gather raises."""
    error = outcome(rank, world, gather_shapes, [(5,), (2,)], [(3,), (2,)], "tenon", "work")
    outcome(rank, world, lambda *_: dist.barrier())
    return error


@transports
def test_an_asynchronous_gather_into_a_small_slot_raises_and_ends_no_rank(driver):
    with ranks.Ranks(2, driver, group_timeout=30) as pool:
        for error in pool.run(gather_into_a_small_slot):
            # The data is on its way during the check, so the transport may see the sizes first.
            by_check = r"rank 0 sends (float32 \[5\].* is float32 \[3\]|5 .*expects 3)"
            assert re.search(by_check + "|sent 20 bytes where 12 were expected", error)


def gather_that_disagrees(rank, world, about):
    root = rank if about == "root" else 0
    dtypes = [torch.float32, torch.int32 if about == "dtype" else torch.float32]
    slots = [put(torch.zeros(1, dtype=dtype)) for dtype in dtypes] if rank == root else None
    dist.gather(put(torch.zeros(1, dtype=dtypes[rank])), slots, dst=root)


@pytest.mark.parametrize(
    ("about", "message"), [("root", "rank 1 names rank 1"), ("dtype", "dtypes must agree")]
)
def test_ranks_that_disagree_on_a_gather_all_raise(about, message):
    for error in ranks.run(outcome, gather_that_disagrees, about, driver="host"):
        assert message in error


def gather_with_a_flaw(rank, world, flaw, async_op):
    """Rank 0's tensor is empty, so that no transport can notice a fault for the plan."""
    sent, slots = put(ramp(2 * rank)), [put(torch.zeros(size)) for size in (0, 2)]
    if flaw == "device":
        slots = [slot.to("tenon:0") for slot in slots]
    if flaw == "expanded":
        slots[1] = slots[1][:1].expand(2)
    work = dist.gather(sent, slots if rank == 1 else None, dst=1, async_op=async_op)
    if async_op:
        work.wait()


@pytest.mark.parametrize("async_op", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("device", "rank 1 has gather_list[0] on tenon:0, but its own tensor on tenon:1."),
        ("expanded", "rank 1 has as gather_list[1] an expanded tensor"),
    ],
)
def test_a_slot_that_the_root_cannot_fill_raises_on_every_rank(flaw, message, async_op):
    for error in ranks.run(outcome, gather_with_a_flaw, flaw, async_op, driver="host"):
        assert message in error


def gathers_in_opposite_orders(rank, world):
    other = dist.new_group()
    slots = [[put(torch.zeros(size)) for size in (1, 2)] for _ in range(2)]
    calls = list(zip((None, other), slots if rank == 0 else (None, None), strict=True))
    works = [
        dist.gather(put(ramp(rank + 1)), into, group=group, async_op=True)
        for group, into in (calls if rank == 0 else reversed(calls))
    ]
    assert all(work.wait() for work in works)
    result = [torch.cat(each).tolist() for each in slots]
    dist.destroy_process_group(other)
    return result


@transports
def test_an_asynchronous_gather_waits_for_no_peer(driver):
    assert ranks.run(gathers_in_opposite_orders, driver=driver)[0] == [[1, 1, 2]] * 2


def test_stock_gather_refuses_uneven_shapes_and_misses_a_wrong_slot():
    shapes = [(2, 3), (6,)]
    got = ranks.run(without, "gather", gather_shapes, shapes, [(3, 2), (6,)], driver="host")
    assert got[1][0] == [[1, 2], [3, 4], [5, 6]]
    assert "Error" in on_stock("gather", gather_shapes, [(1,), (2,)], [(1,), (2,)])[1]


# ---- gather_object


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, result.nbytes)
        return result


def gather_one_large_object(rank, world):
    objects = [bytes(range(250)) * 4000, None, {"rank": torch.tensor(2)}]
    gathered = [0] * world if rank == 2 else None
    with LargestTensor() as largest:
        dist.gather_object(objects[rank], gathered, dst=2)
    assert gathered in (None, objects)
    return round(largest.bytes / 1e6)


@transports
def test_gather_object_needs_the_sum_of_the_sizes(driver):
    assert ranks.run(gather_one_large_object, world=3, driver=driver) == [1, 0, 1]


def gather_objects(rank, world, roots, lengths):
    dist.gather_object(rank, [None] * lengths[rank], dst=roots[rank])


@pytest.mark.parametrize(
    ("roots", "lengths", "message"),
    [
        ((5, 5), (0, 0), "the root is rank 5, but the group has 2 ranks"),
        ((0, 1), (2, 2), "rank 0 names rank 0 as the root, but rank 1 names rank 1"),
        ((0, 0), (1, 0), "rank 0 passed an object_gather_list of length 1"),
        ((0, 0), (2, 2), "rank 1 passed an object_gather_list of length 2"),
    ],
)
def test_a_wrong_root_or_list_of_objects_raises_on_every_rank(roots, lengths, message):
    for error in ranks.run(outcome, gather_objects, roots, lengths, driver="host"):
        assert re.match(f"ValueError: gather_object on group .*{message}", error)


def test_stock_gather_object_needs_the_largest_size_for_each_rank():
    sizes = ranks.run(without, "gather_object", gather_one_large_object, world=3, driver="host")
    assert sizes == [1, 1, 3]


# ---- batch_isend_irecv


def swap(rank, world):
    inbox = put(torch.zeros(2, 3))
    batch = [dist.P2POp(dist.irecv, row, 1 - rank) for row in inbox]
    batch += [dist.P2POp(dist.isend, row, 1 - rank) for row in put(ramp(2, 3) + rank)]
    dist.barrier()
    works = dist.batch_isend_irecv(batch)
    assert all(work.wait() for work in works)
    assert torch.equal(inbox.cpu(), ramp(2, 3) + 1 - rank)
    names = [call["collective"] for call in reversed(recent_collectives())]
    return len(works), names.index("barrier")


@transports
def test_a_batch_is_one_call_with_a_work_for_each_operation(driver):
    assert ranks.run(swap, driver=driver) == [(4, 1)] * 2


def test_stock_gives_one_work_for_a_batch():
    assert ranks.run(without, "batch_isend_irecv", swap, driver="host") == [(1, 1)] * 2


def batch_that_ends_badly(rank, world, fault):
    x, peer = put(ramp(4)), 1 - rank
    last = {
        "device": dist.P2POp(dist.irecv, ramp(2), peer),
        "peer": dist.P2POp(dist.irecv, x[2:], 7),
        "tag": dist.P2POp(dist.irecv, x[2:], peer, tag=-1),
        "overlap": dist.P2POp(dist.irecv, x[1:3], peer),
        "expanded": dist.P2POp(dist.irecv, x[3:].expand(2), peer),
        "freed": dist.P2POp(dist.irecv, put(ramp(2)), peer),
    }
    last["freed"].tensor.untyped_storage().resize_(0)
    dist.batch_isend_irecv([dist.P2POp(dist.isend, x[:2], peer), last[fault]])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("device", "operation 1 is on cpu, but operation 0 is on tenon"),
        ("peer", "operation 1 names rank 7, but the group has 2 ranks"),
        ("tag", "operation 1 has tag -1"),
        ("overlap", "operations 0 and 1 share memory"),
        ("expanded", "operation 1 has an expanded tensor"),
    ],
)
def test_a_bad_batch_sends_nothing(fault, message):
    for error in ranks.run(outcome, batch_that_ends_badly, fault, driver="host"):
        assert re.match(f"ValueError: batch_isend_irecv .*{message}.*Nothing was sent", error)
    assert ranks.run(swap, driver="host") == [(4, 1)] * 2


def sum_after_a_refused_batch(rank, world):
    error, total = outcome(rank, world, batch_that_ends_badly, "freed"), put(torch.ones(1))
    dist.all_reduce(total)
    return error is not None, total.item()


def test_a_batch_that_the_backend_refuses_swallows_no_later_collective():
    assert ranks.run(sum_after_a_refused_batch, driver="host") == [(True, 2)] * 2
    assert ranks.run(swap, driver="host") == [(4, 1)] * 2
    assert on_stock("batch_isend_irecv", sum_after_a_refused_batch) == [(True, 1)] * 2


def compiled_calls(rank, world):
    stock, graphs = dist.batch_isend_irecv.__wrapped__, []

    def record(graph, inputs):
        graphs.append(str(graph.graph))
        return graph.forward

    def exchange(x, start):
        y = torch.empty_like(x)
        works = start([dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, y, 1 - rank)])
        for work in works:
            work.wait()
        return y + 1, len(works)

    def gather(x, slots):
        dist.gather(x + 1, slots)

    x = put(torch.full((2,), float(rank)))
    # Older versions of torch cannot trace sends at all.
    if hasattr(torch._dynamo.config, "enable_p2p_compilation"):
        with torch._dynamo.config.patch(enable_p2p_compilation=True):
            # A script may hold the function from before the patch, or from after.
            for start in (dist.batch_isend_irecv, stock):
                torch._dynamo.reset()
                y, _ = torch.compile(exchange, backend=record, fullgraph=True)(x, start)
                assert y.tolist() == [2 - rank] * 2
                assert "batch_p2p_ops" in graphs.pop()
    torch._dynamo.reset()
    y, works = torch.compile(exchange, backend="eager")(x, dist.batch_isend_irecv)
    assert (y.tolist(), works) == ([2 - rank] * 2, 2)
    slots = [put(torch.zeros(size)) for size in (1, 2)] if rank == 0 else None
    torch.compile(gather, backend="eager")(x[: rank + 1], slots)
    return slots and torch.cat(slots).tolist()


def test_the_overrides_work_under_dynamo():
    assert ranks.run(compiled_calls, driver="host") == [[1, 2, 2], None]


# ---- DistributedDataParallel


def wrap_models(rank, world, difference):
    odd = rank == world - 1
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5 if odd and difference == "shape" else 4))
    if odd and difference == "count":
        model.append(nn.PReLU())
    if odd and difference == "strides":
        model[0].weight = nn.Parameter(torch.ones(2, 3).T)
    DistributedDataParallel(model.to("tenon"))


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("shape", r"2 is float32 \[4, 3\].*\(rank 0, rank 1\) and float32 \[5, 3\].*\(rank 2\)"),
        ("count", r"4 is absent \(rank 0, rank 1\) and float32 \[1\].*\(rank 2\)"),
        ("strides", r"0 is .*strides \(2, 1\) \(rank 0, rank 1\) and .*\(1, 3\) \(rank 2\)"),
    ],
)
def test_differing_models_raise_on_every_rank(difference, message):
    for error in ranks.run(outcome, wrap_models, difference, world=3, driver="host"):
        assert re.match(f"RuntimeError: DDP needs the same model.* parameter {message}", error)
    ranks.run(wrap_models, None, world=3, driver="host")


def test_stock_does_not_tell_rank_zero_that_the_models_differ():
    first, last = on_stock("verify_params_across_processes", wrap_models, "shape")
    assert "[5, 3]" in last
    assert "[5, 3]" not in first


def bare_group(rank, world, store):
    dist.init_process_group(init_method=f"file://{store}", rank=rank, world_size=world)
    try:
        model = DistributedDataParallel(nn.Linear(1, 1, device="tenon"))
        model(put(torch.ones(1) + rank)).backward()
        on_cpu = torch.ones(1)
        dist.all_reduce(on_cpu, group=dist.new_group())
        return dist.get_backend(), model.module.weight.grad.item(), on_cpu.item()
    finally:
        dist.destroy_process_group()


def test_a_group_with_no_backend_named_serves_ddp_only_with_its_patch(tmp_path):
    with ranks.Ranks(2, "host", backend=None) as pool:
        assert pool.run(bare_group, tmp_path / "ours") == [("tenon", 1.5, 2)] * 2
        errors = pool.run(without, "init_process_group", bare_group, tmp_path / "stock")
    # Newer versions of torch get past DDP, and then have no backend for the CPU's tensor.
    fault = "Could not find backend type|No backend type associated with device type cpu"
    assert all(re.search(fault, error) for error in errors)


# ---- Other backends


def objects_and_models(rank, world):
    wrap_models(rank, world, None)
    return gather_shapes(rank, world, SHAPES, SHAPES), gather_one_large_object(rank, world)


def test_the_overrides_serve_a_group_that_has_no_backend_for_the_cpu():
    with ranks.Ranks(3, "sim3", backend="tenon:tenon") as pool:
        gathered, sizes = zip(*pool.run(objects_and_models), strict=True)
    assert (gathered[1][2], sizes) == (21, (1, 0, 1))


def calls_on_gloo(rank, world):
    gloo, x = dist.new_group(backend="gloo"), torch.ones(2)
    counts = [gloo._get_sequence_number_for_group()]
    for reverted in ([], ["gather", "gather_object", "verify_params_across_processes"]):
        with patches.disabled(*reverted) if reverted else contextlib.nullcontext():
            dist.gather(x, [x.clone(), x.clone()] if rank == 0 else None, group=gloo)
            dist.gather_object(rank, [0, 0] if rank == 0 else None, group=gloo)
            dist._verify_params_across_processes(gloo, [x])
        counts.append(gloo._get_sequence_number_for_group())
    # Tenon's groups refuse a batch that sends and receives the same memory.
    batch = [dist.P2POp(op, x, 1 - rank, gloo) for op in (dist.isend, dist.irecv)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    dist.destroy_process_group(gloo)
    return counts


def test_other_backends_make_the_same_calls_as_stock():
    for start, patched, stock in ranks.run(calls_on_gloo, driver="host"):
        assert patched - start == stock - patched > 0
