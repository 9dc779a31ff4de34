"""Real ranks under torchrun, on two of this machine's CPUs."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import child_environment, once, run_python

CPUS = sorted(os.sched_getaffinity(0))[:2]
pytestmark = [once, pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")]

RANK = [sys.executable, str(Path(__file__).with_name("rank.py"))]
# rank.py then applies the patch itself, to a machine with two nodes of two cores.
DESCRIBED = {"TENON_DISABLE_PATCHES": "placement"}


def launch(folder, *, ranks=2, first="", wrapper=(), **settings):
    environment = child_environment()
    for name in [name for name in environment if name.startswith(("OMP_", "MKL_", "KMP_"))]:
        del environment[name]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = [f"--nproc-per-node={ranks}", "--no-python"]
    taskset = ["taskset", "-c", ",".join(map(str, CPUS))]
    done = subprocess.run(
        [*taskset, sys.executable, *torchrun, *options, *wrapper, *RANK, folder, first],
        env=environment | settings,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def test_ranks_take_their_places_and_their_children_are_free(tmp_path):
    # The shell stays between torchrun and the rank.
    wrapper = ["sh", "-c", '"$$@"; exit $$?', "sh"]
    reports = launch(tmp_path, wrapper=wrapper, IN_FULL="1", **DESCRIBED)
    for cpu, report in zip(CPUS, reports, strict=True):
        assert report == {
            "place": [2, [cpu]],
            "status": ["applied", f"threads: 2, CPUs: {cpu}"],
            "masks": [[cpu]],
            "forked": [1, CPUS],
            "fork worker": [1, CPUS],
            "spawn worker": [1, CPUS],
            "reverted": [1, CPUS, [CPUS]],
            "again": [2, [cpu]],
            "chosen later": [3, 3],
        }


def test_the_users_one_thread_is_told_from_torchruns(tmp_path):
    virtual = "os.environ['LOCAL_RANK'] = '0'"  # As torchrun's --virtual-local-rank does.
    reports = launch(tmp_path, first=virtual, OMP_NUM_THREADS="1", **DESCRIBED)
    assert [report["place"] for report in reports] == [[1, [cpu]] for cpu in CPUS]


def test_a_ranks_own_choice_stands(tmp_path):
    choices = [
        "torch.set_num_threads(1)",
        "os.environ['MKL_NUM_THREADS'] = '1'",
        "os.environ['OMP_NUM_THREADS'] = '1'",
        f"os.sched_setaffinity(0, {CPUS[:1]})",
        "os.environ['OMP_PROC_BIND'] = 'false'",
    ]
    # Each is told that it is one of two, so that one job tries them all.
    first = f"exec({choices}[int(os.environ['RANK'])]); os.environ['LOCAL_WORLD_SIZE'] = '2'"
    reports = launch(tmp_path, ranks=5, first=first, **DESCRIBED)
    masks = [CPUS[:1], CPUS[1:], CPUS[:1], CPUS[:1], CPUS]
    assert [report["place"] for report in reports] == [[1, mask] for mask in masks]
    assert [report["status"] for report in reports[3:]] == [
        ["inapplicable", "to a rank with its own affinity mask"],
        ["inapplicable", "where OMP_PROC_BIND is set"],
    ]


def test_a_memory_policy_keeps_the_ranks_unbound(tmp_path):
    if platform.machine() != "x86_64" or not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("needs NUMA in the kernel, and knows set_mempolicy's number only on x86-64")
    # As `numactl --preferred=0` does.
    call = "ctypes.CDLL(None).syscall(238, 1, ctypes.byref(ctypes.c_ulong(1)), ctypes.c_ulong(64))"
    if run_python(f"import ctypes; print({call})").stdout.strip() != "0":
        pytest.skip("this process may not set a memory policy")
    reports = launch(tmp_path, first=f"import ctypes; {call}", **DESCRIBED)
    assert [report["place"] for report in reports] == [[2, CPUS]] * 2


def test_a_lone_rank_keeps_to_the_quota_unless_it_has_chosen(tmp_path):
    """torchrun sets no threads for one rank, and torch's default ignores the quota."""
    [report] = launch(tmp_path, ranks=1, QUOTA="1.5", **DESCRIBED)
    assert report["place"] == [1, CPUS]
    [report] = launch(tmp_path, ranks=1, first="torch.set_num_threads(2)", QUOTA="1.5", **DESCRIBED)
    assert report["place"] == [2, CPUS]


def test_the_import_places_a_rank_unless_its_device_is_elsewhere(tmp_path):
    first = "os.environ['TENON_DRIVER'] = ['host', 'sim'][int(os.environ['RANK'])]"
    on_host, on_sim = launch(tmp_path, first=first)
    assert on_host["status"][0] == "applied"
    assert on_host["place"][0] == 1
    assert on_sim["status"] == ["inapplicable", "to memory that is not the host's"]
    assert on_sim["place"] == [1, CPUS]


def test_another_launchers_ranks_are_left_alone():
    code = """
        from torch_tenon import patches

        [row] = (each for each in patches.status() if each.name == "placement")
        assert (row.state, row.detail) == ("inapplicable", "outside torchrun")
    """
    run_python(code, LOCAL_RANK="0", LOCAL_WORLD_SIZE="2")
