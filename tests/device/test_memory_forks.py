"""What a forked child, such as a DataLoader's worker, keeps of its parent's memory."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.support import DRIVER, ON_CUDA, put, ramp

MIB = 1 << 20

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Calls(Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.function()


def in_a_worker(function):
    [result] = DataLoader(Calls(function), None, num_workers=1, multiprocessing_context="fork")
    return result


def anonymous_bytes():
    """Those that a child shares count too: they become its own when the parent writes."""
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return int(re.search(r"^Anonymous: +(\d+) kB", rollup, re.MULTILINE)[1]) << 10


@pytest.mark.skipif(
    ON_CUDA or DRIVER == "opencl", reason="the runtime decides what a child gets of its memory"
)
@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_a_worker_keeps_none_of_the_cache(kind):
    source = torch.ones(96 * MIB, dtype=torch.uint8)
    put(ramp(2))
    torch.tenon.empty_cache()
    before = in_a_worker(anonymous_bytes)
    copy = put(source) if kind == "device" else source.pin_memory()
    del copy
    assert in_a_worker(anonymous_bytes) - before < 24 * MIB


@pytest.mark.skipif(ON_CUDA, reason="CUDA decides what a child gets of its memory")
def test_a_worker_reads_the_cpu_tensors_that_lie_between_free_blocks():
    kept = []

    @torch.library.custom_op("test_forks::keep", mutates_args=(), device_types="cpu")
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.extend([x, x.numpy(), x.clone()])
        return x + 1

    gaps = []
    for size in (100, 5000, MIB):
        gaps += [put(ramp(size)), ramp(size).pin_memory()]
        keep(put(ramp(size)))
        kept.append(ramp(size).pin_memory())
        gaps += [put(ramp(size)), ramp(size).pin_memory()]
    del gaps

    def are_intact():
        return [torch.equal(torch.as_tensor(each), ramp(len(each))) for each in kept]

    assert in_a_worker(are_intact) == are_intact() == [True] * 12


def test_a_worker_that_reads_a_device_tensor_is_told_why_it_cannot():
    x = put(ramp(MIB))
    with pytest.raises(RuntimeError, match="forked after its parent used it"):
        in_a_worker(x.cpu)
    assert torch.equal(x.cpu(), ramp(MIB))
