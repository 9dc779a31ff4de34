"""A fault at every kernel, copy, allocation and collective of a job, in turn.

The job follows the recipe of docs/distributed.md, beside threads that swallow every error. Whatever
a rank reads without an error must be right, and so must the weights of a job that finishes.
"""

import collections
import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests import ranks
from tests.distributed.training import batch, build, loss_of, sgd, weights, wrapped
from tests.support import once
from torch_tenon.distributed import reinit_process_group

pytestmark = once

STEPS = 2
# The allocator tries this often before it gives up.
TRIES = 3


class RunsOutOfMemory(TorchDispatchMode):
    """At the nth operator. Most take their memory from the cache, where no driver can fail it."""

    def __init__(self, nth):
        super().__init__()
        self.nth, self.calls = nth, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls += 1
        if self.calls == self.nth:
            torch.empty(1 << 50, device="tenon")
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def fault(kind, nth, counts):
    """With 0 there is none. `counts` is given the number of points that there were."""
    if kind == "operator":
        with RunsOutOfMemory(nth) as mode:
            yield
        counts.append(mode.calls)
        return
    calls = torch.empty(2, dtype=torch.int64, device="tenon")
    torch.tenon.empty_cache()
    torch.ops.sim._inject_fault(kind, nth, TRIES if kind == "allocation" else 1, calls[0])
    yield
    torch.ops.sim._inject_fault(kind, 0, 0, calls[1])
    if nth == 0:
        counts.append(calls.diff().item())


def prefetch(stop, stream):
    """Has no part in the step, but shares its streams and its allocator."""
    value = 0
    while not stop.wait(0.004):
        value += 1
        with contextlib.suppress(RuntimeError), torch.tenon.stream(stream):
            sent = torch.full((4,), value).pin_memory().to(stream.device, non_blocking=True)
            assert sent.tolist() == [value] * 4
        with contextlib.suppress(RuntimeError):
            torch.tenon.synchronize(stream.device)


@contextlib.contextmanager
def other_threads():
    stop = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        streams = torch.tenon.default_stream(), torch.tenon.Stream()
        running = [pool.submit(prefetch, stop, stream) for stream in streams]
        try:
            yield
        finally:
            stop.set()
        for each in running:
            each.result()


def reference(rank, seed):
    """In float64: each step's loss on this rank and its gradients, and the last weights."""
    model, steps = build().double(), []
    optimizer = sgd(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        outputs = model(batch(seed + step).double())
        loss_of(outputs).backward()
        gradients = [each.grad.flatten().float() for each in model.parameters()]
        steps.append((loss_of(outputs.chunk(2)[rank]).item(), gradients))
        optimizer.step()
    return steps, [each.float() for each in weights(model)]


def check_step(rank, model, loss, want_loss, want_gradients):
    for parameter, want in zip(model.parameters(), want_gradients, strict=True):
        if (got := parameter.grad) is not None:
            got = (got.to_local() if isinstance(got, DTensor) else got).cpu().flatten()
            # Of two ranks' shards, one begins the gradient and the other ends it.
            torch.testing.assert_close(
                got, want[len(want) - len(got) :] if rank else want[: len(got)]
            )
    assert loss.item() == pytest.approx(want_loss, rel=1e-5)


def train(rank, model, seed, steps):
    """Returns how often it recovered, or None if the job has to go back to a checkpoint."""
    optimizer, recoveries, step = sgd(model), 0, 0
    while True:
        in_optimizer = False
        try:
            if step == STEPS:
                dist.all_reduce(torch.zeros(1))
                return recoveries
            optimizer.zero_grad()
            loss = loss_of(model(batch(seed + step).chunk(2)[rank].to("tenon")))
            loss.backward()
            check_step(rank, model, loss, *steps[step])
            dist.barrier()
            in_optimizer = True
            optimizer.step()
            torch.tenon.synchronize()
            step += 1
        # An error that Python raises inside DDP's reducer comes out as a SystemError.
        except (RuntimeError, SystemError) as error:
            recoveries += 1
            if "timed out" in str(error) or recoveries > 3:
                raise
            try:
                # A step that no peer can be at stands for this rank's exit.
                reinit_process_group(step=-1 - rank if in_optimizer else step)
            except RuntimeError as refusal:
                if "load a checkpoint" not in str(refusal):
                    raise
                return None


def run_job(rank, world, wrapper, kind, nth, faulty_rank, seed):
    """Each job has its own data, so that what an earlier one left in memory is wrong."""
    torch.tenon.set_device(rank)
    model, counts = wrapped(build(), wrapper), []
    steps, want = reference(rank, seed)
    torch.tenon.synchronize()
    with fault(kind, nth if rank == faulty_rank else 0, counts), other_threads():
        recoveries = train(rank, model, seed, steps)
    # A fault that came after the job's end belongs to the other threads.
    with contextlib.suppress(RuntimeError):
        torch.tenon.synchronize()
    if recoveries is None:
        return "stopped", counts
    with FullyShardedDataParallel.summon_full_params(model):
        torch.testing.assert_close(weights(model), want)
    return "recovered" if recoveries else "unharmed", counts


def inject(driver, wrapper, share):
    kinds = ["operator"]
    if driver != "host":
        kinds += ["kernel", "copy", "allocation", *(["collective"] if driver != "sim2" else [])]
    dice, outcomes = random.Random(f"{driver} {wrapper}"), collections.Counter()
    with ranks.Ranks(2, driver, group_timeout=30, TENON_STAGING="quiet") as pair:
        pair.run(run_job, wrapper, "operator", 0, 0, 0)  # The first job makes extra calls.
        for kind in kinds:
            [(outcome, [count]), _] = pair.run(run_job, wrapper, kind, 0, 0, 0)
            assert outcome == "unharmed"
            assert count > 0
            points = range(1, count + 1)
            for nth in points if share is None else dice.sample(points, min(share, count)):
                job = wrapper, kind, nth, dice.randrange(2), dice.randrange(1 << 30)
                try:
                    (first, _), (second, _) = pair.run(run_job, *job)
                except BaseException:
                    print("It was the job", job)
                    raise
                assert first == second
                outcomes[kind, first] += 1
    print("outcomes", driver, wrapper, dict(outcomes))
    assert any(outcome == "recovered" for _, outcome in outcomes)


@pytest.mark.parametrize(
    ("driver", "wrapper"),
    [
        *(("sim3", wrapper) for wrapper in ("ddp", "fsdp1", "fsdp2")),
        ("sim3-1.1", "fsdp2"),
        ("sim2", "ddp"),
        ("unified", "fsdp2"),
        ("host", "fsdp1"),
    ],
)
def test_a_sample_of_the_points(driver, wrapper):
    inject(driver, wrapper, share=3)


@pytest.mark.sweep
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("driver", "wrapper"),
    [
        *itertools.product(["sim3", "sim2", "unified", "host"], ["ddp", "fsdp1", "fsdp2"]),
        ("sim3-1.1", "fsdp2"),
    ],
)
def test_every_point(driver, wrapper):
    inject(driver, wrapper, share=None)
