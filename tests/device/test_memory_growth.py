"""The caches keep within twice the peak, plus a constant, and a steady loop leaves them alone."""

import gc
import random

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests import ranks
from tests.support import DRIVERS, once, run_python
from torch_tenon._C import device as _native

MIB = 1 << 20
SLACK = 32 * MIB  # For each stream, up to four.


@pytest.fixture(autouse=True)
def _on_an_unused_device():
    gc.collect()
    with torch.tenon.device(1):
        torch.tenon.empty_cache()
        torch.tenon.reset_peak_memory_stats()
        torch.tenon.reset_accumulated_memory_stats()
        yield
        torch.tenon.empty_cache()


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="tenon")


def excess():
    return torch.tenon.max_memory_reserved() - 2 * torch.tenon.max_memory_allocated()


@pytest.mark.parametrize("count", [1, 3, 8])
def test_a_growing_tensor_keeps_its_values_and_the_bound(count):
    streams = [torch.tenon.Stream() for _ in range(count)]
    marks, x = torch.arange(24, dtype=torch.uint8), None
    for step in range(24):
        streams[step % count].wait_stream(streams[(step - 1) % count])
        with streams[step % count] as stream:
            grown = block((20 + 2 * step) * MIB)
            grown[:24].copy_(marks if x is None else x[:24])
            if x is not None:
                x.record_stream(stream)
            x = grown
    torch.tenon.synchronize()
    assert torch.equal(x[:24].cpu(), marks)
    assert excess() <= min(count, 4) * SLACK


def test_many_blocks_that_grow_from_small_to_large():
    for size in range(MIB // 8, 3 * MIB, MIB // 8):
        held = [block(size) for _ in range(96 * MIB // size)]
        del held
    for size in range(12 * MIB, 96 * MIB, 12 * MIB):
        block(size)
    assert excess() <= SLACK


def test_small_tensors_that_stay_do_not_pin_each_streams_large_segment():
    kept = []
    for _ in range(8):
        with torch.tenon.Stream():
            block(200 * MIB)
            kept.append(block(2 * MIB))
    assert excess() <= 5 * SLACK


def test_resetting_the_statistics_leaves_the_bound():
    held = [block(40 * MIB) for _ in range(4)]
    del held
    torch.tenon.reset_peak_memory_stats()
    block(50 * MIB)
    assert torch.tenon.memory_stats()["num_device_free"] == 0


def phases(seed):
    """Each fills 64 MiB with blocks of one size, so that no phase's blocks suit the next."""
    draw = random.Random(seed)
    sizes = [int(2 ** draw.uniform(19, 26)) for _ in range(12)]
    return [[size] * (64 * MIB // size) for size in sizes]


@pytest.mark.parametrize("seed", range(3))
def test_a_loop_at_the_bound_settles(seed):
    streams, calls = [torch.tenon.Stream() for _ in range(3)], []
    for _ in range(8):
        for phase, sizes in enumerate(phases(seed)):
            with streams[phase % 3]:
                held = [block(size) for size in sizes]
            del held
        calls.append(torch.tenon.memory_stats()["num_device_alloc"])
    assert calls[-1] == calls[3]
    assert excess() <= 3 * SLACK
    torch.tenon.empty_cache()
    stats = torch.tenon.memory_stats()
    assert {value for key, value in stats.items() if key.endswith(".current")} == {0}


def test_a_loop_settles_even_if_its_small_blocks_must_pin_large_segments():
    streams, calls = [torch.tenon.Stream() for _ in range(4)], []
    for _ in range(12):
        kept = []
        for stream in streams:
            with stream:
                block(200 * MIB)
                kept += [block(11 * MIB) for _ in range(4)]
        calls.append(torch.tenon.memory_stats()["num_device_alloc"])
    assert calls[-1] == calls[-4]


def trains_with_fsdp(rank, world):
    torch.tenon.empty_cache()
    model = nn.Sequential(*(nn.Embedding(2048, 256) for _ in range(4))).tenon()
    for layer in model:
        fully_shard(layer)
    model.forward = lambda tokens: sum(layer(tokens).sum() for layer in model)
    fully_shard(model)
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(8):
        loss = model(torch.arange(4).tenon())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        stats = torch.tenon.memory_stats()
        history.append((stats["num_device_alloc"], stats["num_device_free"]))
    return history


@once
@pytest.mark.parametrize("driver", ["host", "sim3"])
def test_steady_fsdp_stops_calling_the_driver(driver):
    for history in ranks.run(trains_with_fsdp, driver=driver):
        assert history[-1] == history[3]


@once
def test_the_bounds_hold_while_the_host_runs_ahead():
    code = """
        import torch, torch_tenon
        from torch_tenon._C import device as native

        MIB = 1 << 20
        one, seen = torch.ones(1, device="tenon"), torch.zeros(16, device="tenon")
        slow = torch.tenon.Stream(priority=-3)
        slow.wait_stream(torch.tenon.current_stream())

        def use(x, step):
            with slow:
                x[:1].copy_(one)
                seen[step : step + 1].copy_(x[:1], non_blocking=True)

        for owner in (slow, torch.tenon.default_stream()):
            torch.tenon.empty_cache()
            torch.tenon.reset_peak_memory_stats()
            for step in range(16):
                with owner:
                    x = torch.empty((9 + step) * MIB, device="tenon")
                use(x, step)
                x.record_stream(slow)
                del x
            excess = torch.tenon.max_memory_reserved() - 2 * torch.tenon.max_memory_allocated()
            assert excess <= 64 * MIB, excess // MIB
            slow.synchronize()
            assert seen.tolist() == [1] * 16

        for step in range(16):
            x = torch.empty((9 + step) * MIB).pin_memory()
            x[0] = step
            with slow:
                seen[step : step + 1].copy_(x[:1], non_blocking=True)
            assert native.pinned_bytes()["current"] <= 2.25 * x.nbytes + 32 * MIB
            del x
        slow.synchronize()
        assert seen.tolist() == list(range(16))
    """
    run_python(code, **DRIVERS["sim3"], TENON_SIM_SLOW_PRIORITY_MS="20")


def test_pinned_blocks_keep_their_bound_stay_apart_and_settle():
    start, history = _native.pinned_bytes()["current"], []
    for _ in range(6):
        for sizes in phases(0):
            held = [torch.empty(size, dtype=torch.uint8).pin_memory() for size in sizes]
            for mark, tensor in enumerate(held):
                tensor[0] = tensor[-1] = mark
            assert all(t[0] == t[-1] == mark and t[-1:].is_pinned() for mark, t in enumerate(held))
            # A block is up to an eighth larger than its tensor.
            assert _native.pinned_bytes()["current"] <= start + 2 * 72 * MIB + SLACK
            del held, tensor
        history.append(_native.pinned_bytes()["allocated"])
    assert history[-1] == history[2]
