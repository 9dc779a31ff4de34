"""How a group starts, waits and ends."""

import os
import re
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

from tests import ranks
from tests.distributed.training import assert_like_one_process, build, train, weights
from tests.distributed.trouble import TRANSPORTS, WAITS, failure_of, ones, set_timeout, works
from tests.support import child_environment, once, run_python
from torch_tenon.distributed import is_tenon_available, transport

pytestmark = once


def starts_with(rank, world, backend, store):
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world)
    # Many scripts choose their device only now.
    torch.tenon.set_device(rank)
    works(rank, world)
    names = [None] * world
    dist.all_gather_object(names, f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    trained = weights(train(DistributedDataParallel(build().to("tenon")), rank, world))
    served_by = transport()
    dist.destroy_process_group()
    return served_by, trained


@pytest.mark.parametrize("driver", TRANSPORTS)
def test_each_way_to_name_the_backend_serves_cpu_and_device_tensors(driver, tmp_path):
    with ranks.Ranks(2, driver, backend=None) as pair:
        for index, backend in enumerate([None, "tenon", "cpu:gloo,tenon:tenon"]):
            results = pair.run(starts_with, backend, tmp_path / str(index))
            served_by, trained = zip(*results, strict=True)
            assert set(served_by) == {"gloo" if driver == "sim1" else "driver"}
            assert_like_one_process(trained)


def test_the_backend_is_available_only_with_a_driver():
    assert is_tenon_available()
    code = "import torch_tenon.distributed as ours; print(ours.is_tenon_available())"
    assert run_python(code, TENON_DRIVER="/missing.so").stdout == "False\n"


def test_exit_is_clean_however_the_script_ends(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.distributed.endings", tmp_path],
        cwd=Path(__file__).parents[3],
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def waits_for_a_late_rank(rank, world):
    works(rank, world)
    if rank == 0:
        time.sleep(1)
    start = time.process_time()
    dist.all_reduce(ones())
    return time.process_time() - start


def test_waiting_ranks_sleep():
    assert max(ranks.run(waits_for_a_late_rank, world=4, driver="host")) < 0.25


def hook_outlives_an_abandoned_call(rank, world, wait):
    def hook(tensor):
        return tensor

    works(rank, world)
    if rank == 1:
        return None
    set_timeout(0.5)
    # A send or a receive keeps the caller's state only for the profiler.
    with profile(activities=[ProfilerActivity.CPU]), saved_tensors_hooks(hook, hook):
        assert re.search(r"(all_reduce|recv) #\d", failure_of(WAITS[wait]))
    hook = weakref.ref(hook)
    return hook() is not None


@pytest.mark.parametrize(
    ("driver", "wait"), [("host", "cpu"), ("sim1", "all_reduce"), ("sim1", "recv")]
)
def test_gloo_keeps_none_of_the_callers_python_objects(driver, wait):
    """Its threads could free one while Python shuts down, which aborts the process."""
    with ranks.Ranks(2, driver) as pair:
        assert pair.run(hook_outlives_an_abandoned_call, wait)[0] is False


def shared_files(rank, world):
    works(rank, world)
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link.stat() for link in links if os.readlink(link).startswith("/memfd:tenon")]


def test_shared_memory_has_no_name_to_leave_behind_and_is_private():
    with ranks.Ranks(2, "host") as pair:
        [file], _ = pair.run(shared_files)
    assert file.st_nlink == 0
    assert file.st_mode & 0o077 == 0
