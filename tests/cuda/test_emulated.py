"""The core on the CUDA driver, with NVIDIA's libraries emulated on the CPU."""

import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.cuda.builds import EMULATED, needs_toolkit
from tests.distributed.test_training import ddp, fsdp1, fsdp2
from tests.distributed.training import assert_like_one_process
from tests.support import child_environment, once
from tests.test_other_drivers import FILES

pytestmark = [once, needs_toolkit]


def transport(rank, world):
    from torch_tenon.distributed import transport

    return transport()


def test_two_ranks_on_nccl_match_one_process():
    with ranks.Ranks(TENON_DRIVER=str(EMULATED)) as pair:
        for setup in (fsdp2, fsdp1, ddp):
            assert_like_one_process(pair.run(setup))
        assert pair.run(transport) == ["driver"] * 2


def test_ranks_with_host_ids_of_their_own_share_a_gpu():
    with ranks.Ranks(TENON_DRIVER=str(EMULATED), EMULATED_GPUS="1", NCCL_HOSTID="rank-{}") as pair:
        assert pair.run(transport) == ["driver"] * 2


def sum_in_a_new_group(rank, world, store):
    torch.tenon.set_device(rank % torch.tenon.device_count())
    with warnings.catch_warnings(record=True, action="always") as notices:
        dist.init_process_group("tenon", f"file://{store}", rank=rank, world_size=world)
    total = torch.tensor(rank + 1.0, device="tenon")
    dist.all_reduce(total)
    return total.item(), transport(rank, world), " ".join(str(each.message) for each in notices)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"EMULATED_GPUS": "1"}, "ranks 0 and 1 use the same GPU"),
        ({"EMULATED_GPUS": "1", "NCCL_HOSTID": "same"}, "ranks 0 and 1 use the same GPU"),
        ({"EMULATED_NCCL_VERSION": "21403"}, "NCCL is at version 2.14. Install NCCL 2.18 or newer"),
        ({}, "there is no NCCL"),
    ],
)
def test_gloo_serves_a_group_that_nccl_cannot(settings, reason, tmp_path):
    driver = EMULATED
    if not settings:
        driver = shutil.copy(EMULATED, tmp_path)
        (tmp_path / "libnccl.so.2").touch()
    with ranks.Ranks(backend=None, TENON_DRIVER=str(driver), **settings) as pair:
        for total, served_by, notices in pair.run(sum_in_a_new_group, tmp_path / "store"):
            assert (total, served_by) == (3, "gloo")
            assert reason in notices


@pytest.mark.sweep
@pytest.mark.timeout(1200)
def test_the_device_on_one_gpu():
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-m",
            "not sweep",
            "cuda/test_as_the_device.py",
            *FILES,
        ],
        cwd=Path(__file__).parents[1],
        env=child_environment(
            TENON_DRIVER=str(EMULATED),
            TENON_DEVICE_COUNT="2",
            TENON_STAGING="quiet",
            EMULATED_GPUS="1",
        ),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
