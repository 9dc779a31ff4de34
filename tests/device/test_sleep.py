"""`_sleep`, with which PyTorch's tests hold a stream back."""

import pytest
import torch

from tests.support import DRIVER, DRIVERS, once, run_python

# A loaded machine may stall this thread for longer than a short sleep, so longer ones follow.
CYCLES = [10**7 * 4**step for step in range(6)]


def overtakes(cycles):
    """Whether this thread passed a sleeping stream, behind which it has queued a write."""
    x, ones = torch.zeros(4, device="tenon"), torch.ones(4, device="tenon")
    side, after = torch.tenon.Stream(), torch.tenon.Event()
    torch.tenon.synchronize()
    with side:
        torch.tenon._sleep(cycles)
        after.record()
        x.copy_(ones)
    passed = not after.query() and torch.tenon.default_stream().query()
    torch.tenon.current_stream().wait_stream(side)
    assert x.tolist() == [1] * 4
    return passed


def test_it_holds_back_the_current_stream_alone():
    if DRIVER == "host":  # Its copies have ended when their call returns.
        assert not overtakes(CYCLES[0])
    else:
        assert any(map(overtakes, CYCLES))


def test_events_can_time_it():
    start, end = (torch.tenon.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.tenon._sleep(1_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_it_leaves_the_memory_cache_alone():
    with torch.tenon.device(torch.tenon.device_count() - 1):
        before = torch.tenon.memory_stats()
        for cycles in (-1, 0, 1, 3_000_001):
            torch.tenon._sleep(cycles)
        assert torch.tenon.memory_stats() == before


def test_cycles_are_whole():
    with pytest.raises(TypeError, match="'float' object cannot be interpreted as an integer"):
        torch.tenon._sleep(1e6)


@once
def test_a_cuda_script_reaches_it_on_a_device_with_little_memory():
    code = """
        import torch, torch_tenon
        torch_tenon.patches.apply("cuda_scripts")
        torch.cuda._sleep(100_000)
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        assert free < total
    """
    run_python(code, **DRIVERS["sim1"], TENON_SIM_MEMORY_MB="3")
