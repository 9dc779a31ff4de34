import threading

import pytest
import torch

from tests.support import assert_matches, put, ramp


def test_stream_context_sets_and_restores_stream_and_device():
    side = torch.tenon.Stream(device=1)
    assert side != torch.tenon.default_stream(1)
    with torch.tenon.stream(side):
        assert torch.tenon.current_device() == 1
        assert torch.tenon.current_stream() == torch.accelerator.current_stream() == side
        assert torch.tenon.current_stream(0) == torch.tenon.default_stream(0)
    assert torch.tenon.current_device() == 0
    assert torch.tenon.current_stream(1) == torch.tenon.default_stream(1)


def test_a_negative_index_makes_a_stream_of_the_current_device():
    with torch.tenon.device(1):
        assert torch.tenon.Stream(-1).device == torch.device("tenon:1")


def test_the_current_stream_belongs_to_the_thread():
    seen = []
    with torch.tenon.Stream():
        thread = threading.Thread(target=lambda: seen.append(torch.tenon.current_stream()))
        thread.start()
        thread.join()
    assert seen == [torch.tenon.default_stream()]


def test_priority_is_clamped_to_the_devices_range():
    lowest, highest = torch.tenon.Stream.priority_range()
    assert torch.tenon.Stream(priority=-100).priority == max(highest, -3)
    assert torch.tenon.Stream(priority=100).priority == lowest == 0


def test_events_order_streams():
    side, x = torch.tenon.Stream(), put(ramp(1000))
    side.wait_stream(torch.tenon.current_stream())
    with side:
        doubled = x.clone().mul_(2)
        done = side.record_event()
    done.wait()
    torch.accelerator.current_stream().wait_event(done)
    assert_matches(doubled + 1, ramp(1000) * 2 + 1)
    done.synchronize()
    assert done.query()
    assert side.query()


def test_events_time_the_work_between_them():
    start, end = torch.tenon.Event(enable_timing=True), torch.tenon.Event(enable_timing=True)
    start.record()
    put(ramp(100, 100)).clone()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0
    assert start.elapsed_time(start) == 0


def test_timing_needs_timed_and_recorded_events():
    untimed = torch.tenon.current_stream().record_event()
    untimed.synchronize()
    with pytest.raises((ValueError, RuntimeError), match="enable_timing"):
        untimed.elapsed_time(untimed)
    fresh = torch.tenon.Event(enable_timing=True)
    assert fresh.query()
    with pytest.raises((ValueError, RuntimeError), match="recorded"):
        fresh.elapsed_time(fresh)


def test_timing_across_devices_is_a_runtime_error_as_on_cuda():
    events = [torch.tenon.Event(enable_timing=True) for _ in range(2)]
    for index, event in enumerate(events):
        torch.tenon.current_stream(index).record_event(event).synchronize()
    with pytest.raises(RuntimeError, match="recorded on one device"):
        events[0].elapsed_time(events[1])


def test_backward_runs_on_the_forward_stream():
    seen = []
    side = torch.tenon.Stream()
    with side:
        x = put(ramp(3)).requires_grad_()
        y = x * 2
        y.register_hook(lambda grad: seen.append(torch.tenon.current_stream()))
        y.sum().backward()
        assert_matches(x.grad, torch.full((3,), 2.0))
    assert seen == [side]


def test_pinned_memory_round_trip():
    pinned = ramp(6, 5).pin_memory()
    assert pinned.is_pinned()
    assert pinned[3:].is_pinned()
    assert not ramp(6, 5).is_pinned()
    back = pinned.to("tenon", non_blocking=True).to("cpu", non_blocking=True)
    torch.tenon.synchronize()
    assert back.is_pinned() != torch.cuda.is_available(), "torch prefers torch.cuda's pinned memory"
    torch.testing.assert_close(back, ramp(6, 5))
    del pinned, back
    if hasattr(torch.accelerator, "empty_host_cache"):  # Older versions of torch lack it.
        torch.accelerator.empty_host_cache()


def test_non_blocking_copy_does_not_keep_pageable_memory():
    source = ramp(10_000)
    copy = source.to("tenon", non_blocking=True)
    source.zero_()
    assert_matches(copy, ramp(10_000))
