"""A failure of queued work reaches those whose results it spoiled, whoever finds it first."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.ops.compare import HAS_KERNELS
from tests.support import DRIVER

pytestmark = pytest.mark.skipif(
    DRIVER == "host" or not HAS_KERNELS,
    reason="needs the whole kernel table, on asynchronous streams",
)


@pytest.fixture(autouse=True)
def _nothing_is_left_to_raise():
    yield
    torch.tenon.synchronize()


@pytest.fixture
def fail():
    table, index = torch.ones(4, device="tenon"), torch.tensor([99], device="tenon")
    return lambda: table.gather(0, index)


def raises():
    return pytest.raises(IndexError, match="gather")


def in_a_new_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def new_work():
    return (torch.ones(3).tenon() * 2).sum().item()


def test_allocating_leaves_a_failure_to_its_stream(fail):
    side, shared = torch.tenon.Stream(), torch.empty(8, device="tenon")
    side.wait_stream(torch.tenon.current_stream())
    with side:
        fail()
    shared.record_stream(side)
    del shared
    torch.tenon.empty_cache()
    torch.empty(8, device="tenon")
    assert new_work() == 6
    with raises():
        side.synchronize()


def test_pinning_leaves_a_failure_to_the_wait_for_its_result(fail):
    batch = torch.ones(64).pin_memory()
    result = fail()
    batch.to("tenon", non_blocking=True)
    del batch
    time.sleep(0.1)
    torch.ones(64).pin_memory()
    with raises():
        result.cpu()


def test_a_failure_follows_a_wait_downstream_and_not_upstream(fail):
    first, second, third = (torch.tenon.Stream() for _ in range(3))
    with first:
        torch.ones(4, device="tenon")
    second.wait_stream(first)
    with second:
        fail()
    third.wait_stream(second)
    with raises():
        in_a_new_thread(third.synchronize)
    first.synchronize()
    with raises():
        third.synchronize()


WAITS = {
    "device": lambda result, event: torch.tenon.synchronize(),
    "stream": lambda result, event: torch.tenon.current_stream().synchronize(),
    "event": lambda result, event: event.synchronize(),
    "query": lambda result, event: event.query(),
    "copy": lambda result, event: result.cpu(),
    "derived": lambda result, event: (result + 1).item(),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("first", ["this thread", "the other"])
def test_each_thread_that_waits_for_spoiled_work_gets_the_failure_once(fail, first, wait):
    result, event = fail(), torch.tenon.current_stream().record_event()

    def waits(wait):
        with raises():
            WAITS[wait](result, event)
        assert new_work() == 6

    if first == "this thread":
        with raises():
            torch.tenon.synchronize()
        in_a_new_thread(lambda: waits(wait))
    else:
        in_a_new_thread(lambda: waits("device"))
        waits(wait)


def test_a_stream_that_waits_for_spoiled_work_brings_its_thread_the_failure():
    """The prefetcher reuses its buffer, and has had the error before the trainer comes to it."""
    table, index = torch.ones(4, device="tenon"), torch.tensor([99], device="tenon")
    buffer, side = torch.zeros(1, device="tenon"), torch.tenon.Stream()
    torch.tenon.synchronize()

    def prefetch():
        with side:
            torch.gather(table, 0, index, out=buffer)
            event = side.record_event()
            with raises():
                side.synchronize()
            new_work()
            return event, side.record_event()

    spoiled, later = in_a_new_thread(prefetch)
    torch.tenon.current_stream().wait_event(later)
    assert new_work() == 6
    torch.tenon.current_stream().wait_event(spoiled)
    with raises():
        (buffer * 2).tolist()


@pytest.mark.parametrize("write", ["kernel", "copy", "copy from the CPU"])
@pytest.mark.parametrize("use", [torch.clone, torch.relu_])
def test_reading_what_spoiled_work_overwrote_raises_with_no_event(fail, write, use):
    buffer, pinned = torch.zeros(2, device="tenon"), torch.ones(1).pin_memory()
    torch.tenon.synchronize()

    def prefetch():
        result = fail()
        if write == "kernel":
            buffer[:1].add_(result)
        else:
            buffer[:1].copy_(result if write == "copy" else pinned, non_blocking=True)
        with raises():
            torch.tenon.synchronize()
        buffer[1:].fill_(1)

    in_a_new_thread(prefetch)
    assert new_work() == 6
    with raises():
        use(buffer).cpu()


def test_a_thread_that_had_no_part_in_it_sees_no_stale_failure(fail):
    weight = torch.ones(3).tenon()
    with ThreadPoolExecutor(1) as saver:
        assert saver.submit(new_work).result() == 6
        fail()
        with raises():
            torch.tenon.synchronize()
        assert saver.submit(weight.tolist).result() == [1] * 3
        assert saver.submit(new_work).result() == in_a_new_thread(new_work) == 6


@pytest.mark.parametrize("waits_in_backward", [False, True])
def test_autograds_thread_works_for_the_one_that_ran_forward(fail, waits_in_backward):
    x = torch.ones(3, device="tenon", requires_grad=True)

    def step(hook):
        doubled = x * 2
        doubled.register_hook(lambda gradient: (hook(), gradient)[1])
        doubled.sum().backward()
        torch.tenon.synchronize()

    with raises():
        step(lambda: fail().cpu() if waits_in_backward else fail())
    torch.tenon.synchronize()
    step(new_work)


def test_no_wait_passes_while_another_thread_holds_the_report(fail):
    stop, stream = threading.Event(), torch.tenon.current_stream()

    def swallow(wait):
        while not stop.is_set():
            with contextlib.suppress(IndexError):
                wait()

    with ThreadPoolExecutor(2) as pool:
        pool.map(swallow, [stream.synchronize, stream.query])
        try:
            for _ in range(100):
                result = fail()
                with raises():
                    result.cpu()
        finally:
            stop.set()
