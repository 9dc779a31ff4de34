"""Ctrl-C ends a wait, and a failed group is made usable again in place."""

import contextlib
import gc
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from tests import ranks
from tests.distributed.training import (
    STEPS,
    assert_like_one_process,
    batch,
    build,
    loss_of,
    sgd,
    train,
    weights,
    wrapped,
)
from tests.distributed.trouble import (
    TRANSPORTS,
    WAITS,
    await_file,
    failure_of,
    ones,
    recovers,
    works,
)
from tests.support import once
from torch_tenon.distributed import recent_collectives, reinit_process_group

pytestmark = once


# Ctrl-C


def interrupted(rank, world, wait, ready):
    if wait == "backward":
        model = DistributedDataParallel(build().to("tenon"))
        loss = loss_of(model(torch.ones(2, 6, device="tenon")))
    if rank == 1:
        return None
    try:
        try:
            ready.touch()
            loss.backward() if wait == "backward" else WAITS[wait]()
            torch.tenon.synchronize()
        except RuntimeError:
            # Another thread's wait ends with an error, and then Python runs its handler.
            time.sleep(30)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ready.unlink(missing_ok=True)
        return "interrupted"
    return "returned"


@pytest.mark.parametrize(
    ("driver", "wait"),
    [
        *(("host", wait) for wait in ("all_reduce", "work", "cpu", "recv", "backward")),
        *(("sim1", wait) for wait in ("barrier", "future", "backward")),
        *(("sim3", wait) for wait in ("composed", "backward")),
    ],
)
def test_ctrl_c_ends_any_wait(driver, wait, tmp_path):
    with ranks.Ranks(2, driver, group_timeout=3600) as pair:
        pair.run(works)
        pair.start(interrupted, wait, tmp_path / "ready")
        await_file(tmp_path / "ready")
        # On a busy machine, the first may come before the wait has begun.
        for attempt in range(300):
            if not (tmp_path / "ready").exists():
                break
            if attempt % 100 == 3:
                os.kill(pair.processes[0].pid, signal.SIGINT)
            time.sleep(0.1)
        assert pair.results()[0] == "interrupted"
        pair.run(recovers)


# Recovery


def trains_across_failures(rank, world, kind, of_a_layer=False):
    """Rank 1 aborts the group halfway through the first try at each step."""
    model, phase, group = build(), None, dist.group.WORLD
    if of_a_layer:
        group = model[1].process_group = dist.new_group()

    def strike(now):
        if rank == 1 and now == phase:
            group.abort()
        if of_a_layer:
            dist.barrier(group)

    def halfway(module, inputs, output):
        strike("forward")
        output.register_hook(lambda _: strike("backward"))

    model[1].register_forward_hook(halfway)
    model = wrapped(model, kind)
    optimizer = sgd(model)
    for step in range(STEPS):
        phase, rows = "forward" if step == 1 else "backward", batch(99).to("tenon")
        optimizer.zero_grad()
        message = failure_of(lambda rows=rows: loss_of(model(rows)).backward())
        assert "rank 1" in message, message
        phase = None
        reinit_process_group(group)
        train(model, rank, world, optimizer=optimizer, steps=[step])
    with FullyShardedDataParallel.summon_full_params(model):
        return weights(model)


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("driver", TRANSPORTS)
def test_wrappers_go_on_after_a_failure_in_the_middle_of_a_step(driver, kind):
    assert_like_one_process(ranks.run(trains_across_failures, kind, driver=driver))


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_wrappers_go_on_after_a_layers_own_group_fails(kind):
    assert_like_one_process(ranks.run(trains_across_failures, kind, True, driver="host"))


def runs_out_of_memory(rank, world, kind, who, when, in_handler):
    model, failing = build(), False

    def run_out(now):
        if failing and now == when and rank in who:
            torch.empty(1 << 50, device="tenon")

    def halfway(module, inputs, output):
        run_out("forward")
        output.register_hook(lambda _: run_out("backward"))

    def attempt(step):
        try:
            loss = loss_of(model(batch(99).to("tenon")))
            run_out("loss")
            loss.backward()
            dist.barrier()
        except RuntimeError:
            if in_handler:
                reinit_process_group(step=step)
            raise

    model[1].register_forward_hook(halfway)
    model = wrapped(model, kind)
    optimizer = sgd(model)
    for step in range(STEPS):
        failing = True
        optimizer.zero_grad()
        message = failure_of(lambda step=step: attempt(step))
        assert re.search(r"out of memory|rank \d", message), message
        assert "timed out" not in message
        if not in_handler:
            reinit_process_group(step=step)
        failing = False
        train(model, rank, world, optimizer=optimizer, steps=[step])
    with FullyShardedDataParallel.summon_full_params(model):
        return weights(model)


@pytest.mark.parametrize(
    ("who", "when", "in_handler"),
    [
        ([0, 1], "backward", True),
        ([0, 1], "backward", False),
        ([0, 1], "forward", False),
        ([1], "backward", True),
        ([1], "loss", False),
    ],
)
@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_a_ranks_own_error_needs_no_abort(kind, who, when, in_handler):
    results = ranks.run(runs_out_of_memory, kind, who, when, in_handler, driver="host")
    assert_like_one_process(results)


def frozen(rank, world):
    """gc.freeze() hides objects from the search for wrappers."""
    handle = torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: gc.freeze())
    try:
        return runs_out_of_memory(rank, world, "fsdp2", [0, 1], "backward", True)
    finally:
        handle.remove()
        gc.unfreeze()


def test_wrappers_are_found_after_gc_freeze():
    assert_like_one_process(ranks.run(frozen, driver="host"))


def recovers_beside_empty_wrappers(rank, world):
    """As a constructor that raised leaves them, or the collector when C++ still holds one."""
    kinds = [type(wrapped(build(), kind)) for kind in ("ddp", "fsdp1", "fsdp2")]
    empty = [object.__new__(kind) for kind in kinds]
    dist.barrier()
    dist.group.WORLD.abort()
    reinit_process_group()
    works(rank, world)
    assert not any(vars(each) for each in empty)


def test_wrappers_that_are_not_whole_are_passed_over():
    ranks.run(recovers_beside_empty_wrappers, driver="host")


def ddp_with_state(rank, world, options, accumulates, when, failing_step):
    """Returns how many attempts failed, and the weights."""
    model, armed, failures = build(), False, 0
    model.register_buffer("broadcast_in_forward", torch.zeros(3))

    def run_out(now):
        nonlocal armed
        if armed and now == when:
            armed = False
            torch.empty(1 << 50, device="tenon")

    def halfway(module, inputs, output):
        run_out("forward")
        output.register_hook(lambda _: run_out("backward"))

    def attempt(rows):
        if accumulates:
            with model.no_sync():
                (loss_of(model(rows)) / 2).backward()
        (loss_of(model(rows)) / (1 + accumulates)).backward()
        dist.barrier()

    model[1].register_forward_hook(halfway)
    model = DistributedDataParallel(model.to("tenon"), **options)
    model.register_comm_hook(None, allreduce_hook)
    optimizer = sgd(model)
    for step in range(STEPS):
        armed = rank == 0 and step == failing_step
        for _ in range(3):
            optimizer.zero_grad()
            try:
                attempt(batch(step).chunk(world)[rank].to("tenon"))
                break
            except RuntimeError:
                failures += 1
                reinit_process_group(step=step)
        optimizer.step()
    return failures, weights(model)


@pytest.mark.parametrize("failing_step", range(STEPS))
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize(
    ("options", "accumulates"),
    [
        ({}, True),
        ({"static_graph": True}, False),
        ({"static_graph": True, "gradient_as_bucket_view": True}, False),
        ({"find_unused_parameters": True}, True),
    ],
)
def test_ddp_needs_one_retry_whatever_its_options(options, accumulates, when, failing_step):
    results = ranks.run(ddp_with_state, options, accumulates, when, failing_step, driver="host")
    assert [failures for failures, _ in results] == [1, 1]
    assert_like_one_process([got for _, got in results])


def recovers_beside_a_prefetcher(rank, world):
    table, index = torch.ones(4, device="tenon"), torch.tensor([99], device="tenon")
    side = torch.tenon.Stream()
    torch.tenon.synchronize()

    def prefetch():
        with side:
            return table.gather(0, index)

    with ThreadPoolExecutor(1) as pool:
        next_batch = pool.submit(prefetch).result()
    dist.group.WORLD.abort()
    reinit_process_group()
    torch.tenon.current_stream().wait_stream(side)
    with pytest.raises(IndexError, match="gather"):
        next_batch.cpu()


def test_recovery_keeps_the_failure_of_another_threads_work():
    ranks.run(recovers_beside_a_prefetcher, driver="sim3")


def fails_while_peers_use_subgroups(rank, world):
    pairs = {members: dist.new_group(list(members)) for members in [(0, 1), (1, 2), (0, 2)]}
    if rank == 2:
        dist.destroy_process_group(pairs[0, 2])
    if rank == 0:
        assert "rank 1" in failure_of(lambda: dist.all_reduce(ones(), group=pairs[0, 1]))
    if rank == 2:
        assert "rank 0" in failure_of(lambda: dist.recv(ones(), 1, group=pairs[1, 2]))
    reinit_process_group()
    for members in [(0, 1), (1, 2)]:
        if rank in members:
            dist.all_reduce(x := ones(1), group=pairs[members])
            assert x.item() == 2
    works(rank, world)


@pytest.mark.parametrize("driver", TRANSPORTS)
def test_repairing_the_default_group_frees_and_repairs_its_subgroups(driver):
    with ranks.Ranks(3, driver, group_timeout=3600) as three:
        three.run(fails_while_peers_use_subgroups)


def are_at_different_steps(rank, world):
    with pytest.raises(RuntimeError, match="Rank 0 is at step 5, but rank 1 is at step 4"):
        reinit_process_group(step=5 - rank)
    works(rank, world)


def test_ranks_at_different_steps_are_refused_and_keep_a_working_group():
    ranks.run(are_at_different_steps, driver="host")


def reads_after_destroying(rank, world):
    group, x = dist.new_group(), torch.ones(4, device="tenon")
    dist.barrier(group)
    dist.all_reduce(x, group=group)
    if rank == 0:
        dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        dist.destroy_process_group(group)
        assert "was destroyed" in failure_of(x.cpu)
    dist.all_reduce(torch.ones(1))


def test_a_result_that_is_lost_to_destroy_raises_at_its_first_use():
    with ranks.Ranks(2, "host") as pair:
        pair.run(reads_after_destroying)


def abandons_a_receive(rank, world):
    group, inbox = dist.new_group(), torch.zeros(4)
    dist.all_reduce(torch.ones(1), group=group)
    if rank == 0:
        dist.irecv(inbox, 1, group=group)
        group.abort()
    dist.barrier()
    if rank == 1:
        with contextlib.suppress(RuntimeError):
            dist.send(torch.ones(4), 0, group=group)
    dist.barrier()
    time.sleep(0.2)
    assert not inbox.any()


def test_abandoned_work_does_not_touch_a_cpu_tensor():
    with ranks.Ranks(2, "host", group_timeout=30) as pair:
        pair.run(abandons_a_receive)


def reinitialises_before_backward(rank, world):
    def reinit(module, inputs, output):
        reinit_process_group()

    model = wrapped(build(), "ddp")
    model.register_forward_hook(reinit)
    return weights(train(model, rank, world))


def test_reinit_of_a_healthy_group_leaves_the_step_alone():
    assert_like_one_process(ranks.run(reinitialises_before_backward, driver="sim3"))


def resynchronises(rank, world):
    works(rank, world)
    before = recent_collectives()[-1]
    reinit_process_group(rebuild_link=False)
    assert recent_collectives()[-1]["sequence"] == before["sequence"]
    reinit_process_group()
    assert recent_collectives() == []
    works(rank, world)
    foreign = dist.new_group(backend="gloo")
    with pytest.raises(ValueError, match="Tenon created, but this one has the backend 'gloo'"):
        reinit_process_group(foreign)
    dist.barrier()  # Gloo fails a rank that is still connecting when its peer leaves.
    dist.destroy_process_group(foreign)


def test_reinit_keeps_a_healthy_link_on_request_and_refuses_other_backends():
    ranks.run(resynchronises, driver="host")
