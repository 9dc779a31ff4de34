import gc
import pickle
import random
from itertools import pairwise

import pytest
import torch
from torch.cuda import _memory_viz

from tests.support import assert_matches, put, ramp

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _on_an_unused_device():
    gc.collect()
    with torch.tenon.device(1):
        torch.tenon.empty_cache()
        assert torch.tenon.memory_reserved() == 0
        yield
        torch.tenon.set_per_process_memory_fraction(1)


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="tenon")


def segments():
    return [segment for segment in torch.tenon.memory_snapshot() if segment["device"] == 1]


def test_figures_follow_tensors_and_peaks_reset():
    torch.tenon.reset_peak_memory_stats()
    torch.tenon.reset_accumulated_memory_stats()
    small, large = block(1000), block(3 * MIB)
    assert torch.tenon.memory_allocated() == 1024 + 3 * MIB
    del large
    stats = torch.tenon.memory_stats()
    assert stats["requested_bytes.small_pool.current"] == small.numel()
    assert stats["allocated_bytes.large_pool.freed"] == 3 * MIB
    assert torch.tenon.max_memory_allocated() == 1024 + 3 * MIB
    assert torch.accelerator.memory_allocated() == 1024
    assert torch.tenon.memory_reserved() == 22 * MIB
    assert "22.0 MiB" in torch.tenon.memory_summary()
    torch.tenon.empty_cache()
    torch.tenon.reset_peak_memory_stats()
    assert torch.tenon.max_memory_reserved() == 2 * MIB


def test_blocks_split_and_merge():
    whole = block(30 * MIB)
    address = whole.data_ptr()
    del whole
    parts = [block(10 * MIB) for _ in range(3)]
    assert [part.data_ptr() - address for part in parts] == [0, 10 * MIB, 20 * MIB]
    del parts[2], parts[0], parts[0]
    assert block(30 * MIB).data_ptr() == address
    assert torch.tenon.memory_reserved() == 30 * MIB


def test_an_impossible_request_raises_and_the_process_goes_on():
    total = torch.tenon.mem_get_info()[1]
    for size in (total + 1, 1 << 62):
        with pytest.raises(torch.OutOfMemoryError, match=r"tenon:1 is out of memory.*GiB in all"):
            block(size)
    held = block(MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"Tensors hold 1024.00 KiB"):
        block(total)
    with pytest.raises(torch.tenon.OutOfMemoryError):
        held.resize_(total + 1)
    with pytest.raises(torch.OutOfMemoryError):
        held[:1].expand(total + 1).add(1)
    assert held.shape == (MIB,)
    assert_matches(put(ramp(4)) * 2, ramp(4) * 2)


def test_the_cache_is_freed_before_the_limit_is_an_error():
    torch.tenon.set_per_process_memory_fraction(64 * MIB / torch.tenon.mem_get_info()[1])
    torch.tenon.reset_accumulated_memory_stats()
    block(30 * MIB)
    held = block(40 * MIB)
    assert torch.tenon.memory_reserved() == held.numel()
    with pytest.raises(
        torch.OutOfMemoryError, match=r"Tried to allocate 30.00 MiB: .* may use only"
    ):
        block(30 * MIB)
    stats = torch.tenon.memory_stats()
    assert (stats["num_alloc_retries"], stats["num_ooms"]) == (2, 1)
    with pytest.raises(ValueError, match=r"1\.5"):
        torch.tenon.set_per_process_memory_fraction(1.5)


def test_a_snapshot_opens_in_pytorchs_viewer(tmp_path):
    torch.tenon.memory._record_memory_history(max_entries=100)
    try:
        held = block(5 * MIB)
        block(100)
        torch.tenon.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    finally:
        torch.tenon.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    trace = snapshot["device_traces"][1]
    assert [event["action"] for event in trace] == [
        *["segment_alloc", "alloc"] * 2,
        *["free_requested", "free_completed"],
    ]
    assert trace[1]["addr"] == held.data_ptr()
    assert [frame["name"] for frame in trace[1]["frames"][:1]] == ["block"]
    assert "5.0MiB" in _memory_viz.trace(snapshot)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_keeps_blocks_apart_and_figures_true(seed):
    draw = random.Random(seed)
    streams = [torch.tenon.default_stream(), torch.tenon.Stream(), torch.tenon.Stream()]
    live = []
    for step in range(300):
        if live and draw.random() < 0.45:
            tensor, mark, stream = live.pop(draw.randrange(len(live)))
            with stream:
                assert tensor[0].item() == tensor[-1].item() == mark
            if draw.random() < 0.3:
                tensor.record_stream(draw.choice(streams))
        else:
            with draw.choice(streams) as stream:
                tensor = block(int(2 ** draw.uniform(0, 24)))
                tensor[0] = tensor[-1] = step % 256
            live.append((tensor, step % 256, stream))
        del tensor
        if draw.random() < 0.03:
            torch.tenon.empty_cache()
        if step % 10:
            continue
        spans = sorted((t.data_ptr(), t.data_ptr() + t.numel()) for t, _, _ in live)
        assert all(a[1] <= b[0] for a, b in pairwise(spans))
        for segment in segments():
            states = [each["state"] for each in segment["blocks"]]
            assert ("inactive", "inactive") not in pairwise(states)
        blocks = [each for segment in segments() for each in segment["blocks"]]
        used = [each for each in blocks if each["state"] == "active_allocated"]
        assert sorted((b["address"], b["address"] + b["requested_size"]) for b in used) == spans
        assert sum(each["size"] for each in used) == torch.tenon.memory_allocated()
        assert sum(each["size"] for each in blocks) == torch.tenon.memory_reserved()
    live.clear()
    torch.tenon.empty_cache()
    stats = torch.tenon.memory_stats()
    assert {value for key, value in stats.items() if key.endswith(".current")} == {0}


def test_training_leaves_memory_flat():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).tenon()
    optimizer = torch.optim.AdamW(model.parameters())
    x = put(ramp(4, 8))
    reserved = []
    for _ in range(40):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        reserved.append(torch.tenon.memory_reserved())
    assert reserved[-1] == reserved[2]
    assert torch.tenon.memory_stats()["allocation.all.current"] < 20
