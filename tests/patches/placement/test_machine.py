"""Reading a machine's topology and quota."""

import math
import os

import pytest

from torch_tenon.patches._placement._machine import Machine, read_machine

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "39 36 0:35 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def describe(root, nodes, cores=(), caches=()):
    """Each argument holds lists of CPUs, in the kernel's notation."""
    files = {f"node/node{number}/cpulist": cpus for number, cpus in enumerate(nodes)}
    groups = {"topology/thread_siblings_list": cores, "cache/index3/shared_cpu_list": caches}
    for name, lists in groups.items():
        files |= {f"cpu/cpu{cpu}/{name}": cpus for cpus in lists for cpu in cpus.split(",")}
    write(root / "sys/devices/system", files)


def test_hyperthreads_are_one_core_and_the_mask_cuts_them(tmp_path):
    describe(tmp_path, ["0-1,4-5", "2-3,6-7", ""], ["0,4", "1,5", "2,6", "3,7"])
    assert read_machine(set(range(8)), tmp_path).nodes == (({0, 4}, {1, 5}), ({2, 6}, {3, 7}))
    assert read_machine({2, 6, 7}, tmp_path).nodes == (({2, 6}, {7}),)


def test_cores_that_share_a_cache_are_neighbours(tmp_path):
    describe(tmp_path, ["0-3"], caches=["0,2", "1,3"])
    assert read_machine({0, 1, 2, 3}, tmp_path).nodes == (({0}, {2}, {1}, {3}),)


def test_without_the_files_each_cpu_is_a_core(tmp_path):
    assert read_machine({3, 1}, tmp_path) == Machine((({1}, {3}),), math.inf)


def test_this_machines_cores_hold_each_allowed_cpu_once():
    allowed = os.sched_getaffinity(0)
    machine = read_machine(allowed)
    assert sorted(cpu for node in machine.nodes for core in node for cpu in core) == sorted(allowed)
    assert machine.quota > 0


def v1(folder, time):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": time,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 50000,
    }


@pytest.mark.parametrize(
    ("mounts", "memberships", "files", "quota"),
    [
        ([V2], "0::/a/b", {"a/b/cpu.max": "max 100000"}, math.inf),
        ([V2], "0::/a/b", {"a/b/cpu.max": "250000 100000"}, 2.5),
        ([V2], "0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "150000 50000"}, 3),
        ([V2], "0::/a", {"b/cpu.max": "100000 100000"}, math.inf),
        ([V2], "0::/", {"cpu.max": "400000 100000"}, 4),
        ([V1.format("/")], "2:cpu,cpuacct:/a", v1("a", -1), math.inf),
        ([CPUSET, V1.format("/")], "3:cpuset:/b\n2:cpu,cpuacct:/a\n0::/", v1("a", 300000), 6),
        ([V1.format("/")], "2:cpu,cpuacct:/a/b", v1("a/b", -1) | v1("a", 25000), 0.5),
        ([V1.format("/docker/c")], "2:cpu,cpuacct:/docker/c", v1("", 100000), 2),
        ([V1.format("/docker/c")], "2:cpu,cpuacct:/docker/c/a", v1("a", 50000), 1),
    ],
)
def test_the_quota_is_the_least_of_the_cgroup_and_its_ancestors(
    tmp_path, mounts, memberships, files, quota
):
    write(tmp_path / "proc/self", {"mountinfo": "\n".join(mounts), "cgroup": memberships})
    write(tmp_path / "sys/fs/cgroup", files)
    assert read_machine({0}, tmp_path).quota == quota
