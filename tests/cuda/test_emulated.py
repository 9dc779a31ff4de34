"""The core on the CUDA driver, with NVIDIA's libraries emulated on the CPU."""

import ctypes
import os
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
from tests.cuda.test_device_nccl import join
from tests.distributed.test_routes import FIRST_USES, on_a_new_group
from tests.distributed.test_training import ddp, fsdp1, fsdp2, hsdp, pipeline
from tests.distributed.training import assert_like_one_process
from tests.support import child_environment, once, run_python
from tests.test_other_drivers import FILES

pytestmark = [once, needs_toolkit]


def transport(rank, world):
    from torch_tenon.distributed import transport

    return transport()


def communicators(rank, world, which="alive"):
    nccl = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    return ctypes.c_int.in_dll(nccl, f"emulated_nccl_{which}").value


def gathers(rank, world):
    slots = [torch.empty(2, device="tenon") for _ in range(world)] if rank == 0 else None
    dist.gather(torch.full((2,), rank + 1.0, device="tenon"), slots)
    return slots and torch.cat(slots).tolist()


def destroy(rank, world):
    dist.destroy_process_group()


def test_two_ranks_on_nccl_match_one_process_with_few_communicators():
    with ranks.Ranks(TENON_DRIVER=str(EMULATED)) as pair:
        for setup in (fsdp2, fsdp1, ddp):
            assert_like_one_process(pair.run(setup))
        assert pair.run(gathers) == [[1, 1, 2, 2], None]
        assert pair.run(communicators) == [1, 1]
        first, second = pair.run(pipeline, "Schedule1F1B")
        assert_like_one_process([first + second])
        assert pair.run(communicators) == [3, 3], "one more for each direction"
        assert pair.run(transport) == ["driver"] * 2
        pair.run(destroy)
        assert pair.run(communicators) == [0, 0]


def split_off_three(rank, world):
    group = dist.split_group(split_ranks=[[0, 1, 3]])
    total = torch.tensor(rank, device="tenon")
    if rank != 2:
        dist.all_reduce(total, group=group)
    return total.item()


@pytest.mark.sweep
def test_each_dimension_of_a_mesh_and_each_split_has_one_communicator(tmp_path):
    with ranks.Ranks(4, backend=None, TENON_DRIVER=str(EMULATED)) as job:
        job.run(join, tmp_path / "store")
        assert_like_one_process(job.run(hsdp))
        assert job.run(communicators) == [3] * 4
        before = job.run(communicators, "splits")[0]
        assert job.run(split_off_three) == [4, 4, 2, 4]
        assert job.run(communicators) == [4, 4, 3, 4]
        assert job.run(communicators, "splits") == [before + (rank != 2) for rank in range(4)]


@pytest.mark.sweep
def test_the_first_use_of_routes():
    with ranks.Ranks(3, TENON_DRIVER=str(EMULATED)) as job:
        for case in FIRST_USES:
            job.run(on_a_new_group, case)
        assert job.run(communicators) == [1] * 3


def test_ranks_with_host_ids_of_their_own_share_a_gpu():
    with ranks.Ranks(TENON_DRIVER=str(EMULATED), EMULATED_GPUS="1", NCCL_HOSTID="rank-{}") as pair:
        assert pair.run(transport) == ["driver"] * 2


@pytest.mark.parametrize(("chosen", "queues"), [("", "32"), ("1", "1")])
def test_cuda_gets_all_its_hardware_queues_unless_the_user_has_chosen(chosen, queues):
    code = f"""
        import os, torch, torch_tenon

        name = "CUDA_DEVICE_MAX_CONNECTIONS"
        os.putenv(name, {chosen!r}) if {chosen!r} else os.unsetenv(name)
        torch.tenon.init()
        os.system("printenv " + name)
    """
    assert run_python(code, TENON_DRIVER=str(EMULATED)).stdout.strip() == queues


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
            "cuda/test_device_nccl.py",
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
