"""Groups on NCCL, on any number of GPUs. Runs with TENON_DRIVER=cuda."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.distributed import test_training as training
from tests.distributed.test_routes import (
    a_first_all_to_all_waits_for_no_peer,
    a_first_batch_meets_messages_that_depend_on_each_other,
    a_wait_for_a_first_message_blocks_only_the_stream,
    first_messages_wait_for_no_peer,
    on_a_new_group,
)
from tests.distributed.training import assert_like_one_process
from tests.distributed.values import (
    all_gather_single,
    blank,
    check,
    dense,
    reduce_scatter_single,
    reduced,
    values,
)
from tests.support import DRIVER, ON_CUDA

pytestmark = pytest.mark.skipif(not ON_CUDA, reason="needs TENON_DRIVER=cuda")

# Three, since an average takes another way where the ranks are not a power of two.
WORLD = 3
# NCCL takes ranks on one GPU for machines of their own, which talk over the loopback interface.
ON_ONE_GPU = {"NCCL_HOSTID": "rank-{}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
# More than NCCL buffers, and more than the threads of a division. It is odd, and so unaligned.
LARGE = 3_000_001 if DRIVER == "cuda" else 30_001


def join(rank, world, store):
    device = torch.device("tenon", rank % torch.tenon.device_count())
    torch.tenon.set_device(device)
    dist.init_process_group(
        "tenon", f"file://{store}", rank=rank, world_size=world, device_id=device
    )


def carrier(rank, world, group=None):
    from torch_tenon.distributed import transport

    return transport(group)


def gpus(rank, world):
    return torch.tenon.device_count()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"NCCL_SOCKET_IFNAME": "lo", "TENON_DEVICE_COUNT": None}
    with ranks.Ranks(1, backend=None, **settings) as probe:
        settings |= ON_ONE_GPU if probe.run(gpus)[0] < WORLD else {}
    with ranks.Ranks(WORLD, backend=None, **settings) as job:
        job.run(join, tmp_path_factory.mktemp("nccl") / "store")

        def on_nccl(body, *args):
            results = job.run(body, *args, timeout=60 if DRIVER == "cuda" else 200)
            assert job.run(carrier) == ["driver"] * WORLD
            return results

        yield on_nccl


def reductions(rank, world):
    cases = [(dtype, "SUM", 7) for dtype in (torch.int8, torch.int64, torch.float16)]
    cases += [(torch.float32, name, 7) for name in ("PRODUCT", "MIN", "MAX")]
    cases += [(dtype, "AVG", LARGE) for dtype in (torch.bfloat16, torch.float32, torch.float64)]
    for dtype, name, size in cases:
        parts = [values(each, world * size, dtype=dtype) for each in range(world)]
        want, op = reduced(name, parts), getattr(dist.ReduceOp, name)
        whole, mine = dense(parts[rank]), blank(dense, size, dtype=dtype)
        reduce_scatter_single(mine, whole, op)
        dist.all_reduce(whole, op, async_op=True).wait()
        check([mine, whole], [want.chunk(world)[rank], want], f"{name} {dtype}")


def movements(rank, world):
    parts = [values(each, LARGE, dtype=torch.bfloat16) for each in range(world)]
    own, whole = dense(parts[rank]), blank(dense, world * LARGE, dtype=torch.bfloat16)
    all_gather_single(whole, own)
    dist.broadcast(own, 2)
    check([whole, own], [torch.cat(parts), parts[2]])
    # Rank 0 sends nothing to itself, and the others get parts of unequal sizes.
    sent = expected = [rank + each for each in range(world)]
    got = blank(dense, sum(expected))
    outbox = torch.cat([values(9 * rank + peer, size) for peer, size in enumerate(sent)])
    dist.all_to_all_single(got, dense(outbox), expected, sent)
    check(got, torch.cat([values(9 * peer + rank, size) for peer, size in enumerate(expected)]))


def a_kernel_is_loaded_between_a_first_receive_and_its_send(rank, world):
    group, inbox = dist.new_group(), blank(dense, LARGE)
    arrival = dist.irecv(inbox, (rank - 1) % world, group)
    outbox = dense(values(rank, LARGE)).copysign(torch.full((1,), -1.0, device="tenon"))
    dist.isend(outbox, (rank + 1) % world, group).wait()
    arrival.wait()
    check(inbox, -values((rank - 1) % world, LARGE).abs())
    assert carrier(rank, world, group) == "driver"
    dist.barrier()
    dist.destroy_process_group(group)


def a_kernel_is_loaded_while_a_send_waits_for_its_data(rank, world):
    after, before, size = (rank + 1) % world, (rank - 1) % world, 4096 if DRIVER == "cuda" else 500
    ones, small = torch.ones(size, size, device="tenon"), torch.ones(3, device="tenon")
    inbox = ones @ ones  # cuBLASLt loads its kernel now, and not behind the receive.
    for is_warm in (False, True):
        inbox.zero_()
        works = [dist.irecv(inbox, before), dist.isend(ones @ ones, after)]
        fresh = small.hypot(small) if is_warm else small
        for work in works:
            work.wait()
        torch.tenon.synchronize()
    check(inbox, torch.full((size, size), float(size)))
    check(fresh, torch.full((3,), 2**0.5), exact=False)


def rings(rank, world):
    """The second needs each GPU to run a waiting send and a receive side by side."""
    after, before = (rank + 1) % world, (rank - 1) % world
    outbox, inboxes = dense(values(rank, LARGE)), [blank(dense, LARGE) for _ in range(2)]
    batch = [dist.P2POp(dist.isend, outbox, after), dist.P2POp(dist.irecv, inboxes[0], before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    for work in (dist.isend(outbox, after), dist.irecv(inboxes[1], before)):
        work.wait()
    check(inboxes, [values(before, LARGE)] * 2)


def splits(rank, world):
    from torch_tenon.distributed import recent_collectives

    ends = dist.split_group(split_ranks=[[0, 2]])
    assert recent_collectives()[-1]["collective"] == "split_group"
    assert recent_collectives()[-1]["state"] != "failed"
    if rank != 1:
        x = dense(values(rank, 5))
        dist.all_reduce(x, group=ends)
        check(x, values(0, 5) + values(2, 5))
        assert carrier(rank, world, ends) == "driver"
        ends._get_backend(x.device).abort()
    dist.barrier()


def an_abort_ends_a_load_behind_a_stuck_collective(rank, world):
    group, x = dist.new_group(), dense(values(rank, 5))
    dist.all_reduce(x, group=group)
    torch.tenon.synchronize()
    if rank == 0:
        work = dist.all_reduce(x, group=group, async_op=True)
        aborter = threading.Timer(1, group._get_backend(x.device).abort)
        aborter.start()
        assert torch.ones(3, device="tenon").nextafter(torch.ones(3, device="tenon")).sum() == 3
        aborter.join()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            work.wait()
    dist.barrier(dist.new_group(backend="gloo"))


@pytest.mark.parametrize(
    "case",
    [
        a_first_all_to_all_waits_for_no_peer,
        reductions,
        movements,
        first_messages_wait_for_no_peer,
        a_first_batch_meets_messages_that_depend_on_each_other,
        rings,
        a_kernel_is_loaded_between_a_first_receive_and_its_send,
        a_kernel_is_loaded_while_a_send_waits_for_its_data,
        splits,
    ],
)
def test_on_three_ranks(run, case):
    run(case)


def test_a_route_opens_while_the_peer_is_idle(run):
    run(on_a_new_group, a_wait_for_a_first_message_blocks_only_the_stream)


def fsdp2_in_batches(rank, world):
    from torch_tenon.distributed import recent_collectives

    trained = training.fsdp2(rank, world)
    batches = {call["collective"] for call in recent_collectives() if "batch" in call["detail"]}
    assert batches == {"all_gather", "reduce_scatter"}
    return trained


@pytest.mark.parametrize("setup", [training.ddp, fsdp2_in_batches])
def test_training_matches_one_process(run, setup):
    assert_like_one_process(run(setup))


def test_an_abort_is_not_held_up(run):
    """It comes last, since a failure here leaves the ranks stuck."""
    run(an_abort_ends_a_load_behind_a_stuck_collective)
