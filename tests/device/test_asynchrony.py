"""What only an asynchronous driver can show. Each piece of work on a `slow` stream takes DELAY."""

import os
import signal
import threading

import pytest
import torch

from tests.ops.compare import HAS_KERNELS
from tests.support import assert_matches, put, ramp

DELAY_MS = int(os.environ.get("TENON_SIM_SLOW_PRIORITY_MS", "0"))
pytestmark = pytest.mark.skipif(DELAY_MS == 0, reason="needs sim with TENON_SIM_SLOW_PRIORITY_MS")


def held_back(pieces=10):
    """A stream that is busy for the next `pieces` * DELAY."""
    a, b = torch.zeros(1, device="tenon"), torch.zeros(1, device="tenon")
    torch.tenon.synchronize()
    slow, stream = torch.tenon.Stream(priority=-3), torch.tenon.Stream()
    with slow:
        for _ in range(pieces):
            a.copy_(b)
    a.record_stream(slow)
    b.record_stream(slow)
    stream.wait_stream(slow)
    return stream


@pytest.fixture(autouse=True)
def _drained():
    yield
    torch.tenon.synchronize()


def test_a_missing_stream_wait_gives_the_stale_value():
    x, ones = put(torch.zeros(4)), put(torch.ones(4))
    side = held_back()
    with side:
        x.copy_(ones)
    assert x.tolist() == [0] * 4
    assert not side.query()
    torch.tenon.current_stream().wait_stream(side)
    assert (x + 0).tolist() == [1] * 4


def test_two_streams_write_interleaved_views_of_one_storage():
    whole = put(torch.zeros(64, 4))
    rows = [put(ramp(4) * i) for i in range(32)]
    side = held_back(pieces=2)
    with side:
        for i, row in enumerate(rows):
            whole[2 * i + 1].copy_(row)
    rounds = 0
    # No driver has a kernel for this one, so on opaque memory its gaps are staged with it.
    while rounds == 0 or not side.query():
        whole[::2].add_(1.25).trunc_()
        rounds += 1
    want = torch.full((64, 4), float(rounds))
    want[1::2] = torch.arange(32.0).unsqueeze(1) * ramp(4)
    assert_matches(whole, want)


def test_record_stream_keeps_a_freed_block_from_reuse():
    x, copy = put(ramp(300)), put(torch.zeros(300))
    side = held_back()
    with side:
        copy.copy_(x)
    x.record_stream(side)
    address = x.data_ptr()
    del x
    stats = torch.tenon.memory_stats()
    assert stats["active_bytes.all.current"] > stats["allocated_bytes.all.current"]
    others = [put(torch.zeros(300)) for _ in range(20)]
    assert address not in [other.data_ptr() for other in others]
    side.synchronize()
    assert_matches(copy, ramp(300))


def test_a_busy_streams_cached_memory_goes_to_no_other_stream():
    torch.tenon.empty_cache()
    source, kept = put(ramp(3 << 20)), put(torch.zeros(3 << 20))
    side = held_back()
    with side:
        scratch = source.clone()
        kept.copy_(scratch)
        address = scratch.data_ptr()
        del scratch
    other = torch.empty(3 << 20, device="tenon")
    assert other.data_ptr() != address
    side.synchronize()
    assert_matches(kept, ramp(3 << 20))
    assert torch.empty(3 << 20, device="tenon").data_ptr() == address


def test_memory_that_a_second_stream_reads_goes_to_no_third():
    """As on CUDA, its own stream need only wait for the reader before it next allocates."""
    torch.tenon.empty_cache()
    kept = put(torch.zeros(3 << 20))
    with torch.tenon.Stream():
        gradient = put(ramp(3 << 20))
    reader = held_back()
    with reader:
        kept.copy_(gradient)
    del gradient
    with torch.tenon.Stream():
        put(torch.zeros(3 << 20))
    reader.synchronize()
    assert_matches(kept, ramp(3 << 20))


@pytest.mark.parametrize("columns", [slice(None), slice(0, 4, 2)])
def test_a_converting_copy_follows_the_copy_that_fills_its_pinned_source(columns):
    x, pinned = put(ramp(3, 4)), torch.zeros(3, 4).pin_memory()
    with held_back(pieces=2):
        pinned.copy_(x, non_blocking=True)
        back = pinned[:, columns].to("tenon", torch.float64, non_blocking=True)
        assert_matches(back, ramp(3, 4)[:, columns].double())


@pytest.mark.skipif(not HAS_KERNELS, reason="needs the cast kernel")
def test_pinned_copies_that_convert_are_asynchronous():
    source, back = ramp(3, 4).pin_memory(), torch.zeros(4, 3, dtype=torch.int64).pin_memory().T
    side = held_back()
    with side:
        back.copy_(source.to("tenon", torch.float16, non_blocking=True), non_blocking=True)
    assert not side.query()
    side.synchronize()
    torch.testing.assert_close(back, ramp(3, 4).long())


def test_pinned_copies_are_asynchronous_and_keep_their_memory():
    target = put(torch.zeros(5000))
    side = held_back()
    with side:
        pinned = ramp(5000).pin_memory()
        target.copy_(pinned, non_blocking=True)
        del pinned
        overwriting = torch.zeros(5000).pin_memory()
        back = target.to("cpu", non_blocking=True)
    assert not side.query()
    side.synchronize()
    torch.testing.assert_close(back, ramp(5000))
    assert not overwriting.any()


@pytest.mark.parametrize("rows", [3, 100_000])
@pytest.mark.parametrize("kind", ["plain", "converted", "transposed", "expanded", "into gaps"])
def test_a_non_blocking_copy_from_pageable_memory_waits_for_nothing(kind, rows):
    source = {"transposed": ramp(4, rows).T, "expanded": ramp(4)}.get(kind, ramp(rows, 4))
    whole = put(torch.zeros(rows, 8 if kind == "into gaps" else 4))
    whole = put(whole.cpu().double()) if kind == "converted" else whole
    want = whole.cpu()
    want[:, :4] = source
    side = held_back()
    with side:
        whole[:, :4].copy_(source, non_blocking=True)
        source.zero_()
        del source
        overwriting = torch.zeros(rows, 4, dtype=whole.dtype).pin_memory()
    assert not side.query()
    side.synchronize()
    assert_matches(whole, want)
    assert not overwriting.any()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_a_copy_from_pageable_memory_does_not_rely_on_torchs_choice_of_pinned_memory():
    """Where torch.cuda finds a GPU, torch's factories take theirs from it."""

    def foreign(size, stride, *, dtype=None, **_):
        return torch.empty(size, dtype=dtype).as_strided(size, stride)

    targets, side = [put(torch.zeros(1000)) for _ in range(4)], held_back()
    with torch.library._scoped_library("aten", "IMPL") as library, side:
        library.impl("empty_strided", foreign, "CPU")
        for scale, target in enumerate(targets):
            target.copy_(ramp(1000) * scale, non_blocking=True)
    assert not side.query()
    side.synchronize()
    for scale, target in enumerate(targets):
        assert_matches(target, ramp(1000) * scale)


@pytest.mark.skipif(not HAS_KERNELS, reason="needs the whole kernel table")
@pytest.mark.parametrize("pinned", [False, True])
def test_an_index_on_the_cpu_is_read_at_the_call(pinned):
    x, index = put(ramp(5)), torch.tensor([3, 1], pin_memory=pinned)
    side = held_back()
    with side:
        chosen = x[index]
        x[index] = torch.tensor(7.0)
        index.zero_()
        assert pinned or not side.query()
        assert_matches(chosen, ramp(5)[[3, 1]])
        assert_matches(x, ramp(5).index_fill(0, torch.tensor([3, 1]), 7))


def test_a_non_blocking_copy_to_pageable_memory_is_done_at_its_return():
    x, back = put(ramp(5)), torch.zeros(5)
    with held_back(pieces=2):
        back.copy_(x, non_blocking=True)
    torch.testing.assert_close(back, ramp(5))


def test_a_copy_between_devices_waits_for_both_current_streams():
    source, value = put(torch.zeros(8)), put(ramp(8))
    side = held_back(pieces=2)
    with side:
        source.copy_(value)
        arrived = source.to("tenon:1")
    assert_matches(arrived, ramp(8))


def test_ctrl_c_ends_a_wait():
    side = held_back(pieces=20)
    timer = threading.Timer(DELAY_MS / 1000, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        side.synchronize()
    assert not side.query()
