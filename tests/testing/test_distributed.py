"""The plugin, on tests that use PyTorch's helpers for distributed tests."""

import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.portable.opencl import needs_pocl
from tests.support import DRIVERS, child_environment, once

pytestmark = once

CASES = Path(__file__).with_name("distributed_cases.py")


def run(folder, selection, *options, **environment):
    """By test, its outcome and what was said about it."""
    (folder / "test_cases.py").write_text(CASES.read_text())
    command = [sys.executable, "-m", "pytest", "-p", "torch_tenon.testing", "-k", selection]
    settings = {"TENON_DEVICE_COUNT": "2", "TORCH_DISABLE_ADDR2LINE": "1"}
    # A file, and not a pipe, which would wait for any rank that is left behind.
    with (folder / "output").open("w") as output:
        subprocess.run(
            [*command, "--junit-xml=results.xml", *options],
            cwd=folder,
            env=child_environment(**settings, **environment, RANK_FOLDER=str(folder)),
            stdout=output,
            stderr=output,
            timeout=500,
            check=False,
        )
    print((folder / "output").read_text())
    results = {}
    for case in ElementTree.parse(folder / "results.xml").iter("testcase"):
        name = f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}"
        ends = [each for each in case if each.tag in ("failure", "error", "skipped")]
        results[name] = f"{ends[0].tag}: {ends[0].get('message')}" if ends else "passed"
    return results


def check(results, expected):
    assert results.keys() == expected.keys()
    for name, start in expected.items():
        assert results[name].startswith(start), name


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def check_that_the_ranks_end(folder):
    pids = [file.name for file in folder.iterdir() if file.name.isdecimal()]
    assert len(pids) == 2
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, pids))


def test_ranks_train_on_the_device_or_say_why_not(tmp_path):
    chosen = "test_gradients or test_three_devices or test_multicast or Large or test_streams"
    check(
        run(tmp_path, chosen, "-n0", **DRIVERS["sim3"]),
        {
            "TestSpawned.test_gradients": "passed",
            "TestSpawned.test_three_devices": "skipped: It needs 3 devices",
            "TestSpawned.test_multicast": "skipped: It needs CUDA's access",
            "TestLargeDTensor.test_matmul": "skipped: It needs 3 devices, and would run on the CPU",
            "TestThreads.test_streams": "passed",
        },
    )


@pytest.mark.sweep
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("driver", "name"), [("host", "tenon"), pytest.param("opencl", "acme", marks=needs_pocl)]
)
def test_each_kind_of_case_uses_the_device(tmp_path, driver, name):
    chosen = "not (Endings or Large or three_devices or multicast)"
    check(
        run(tmp_path, chosen, **DRIVERS[driver], TENON_DEVICE_NAME=name),
        {
            "TestSpawned.test_gradients": "passed",
            "TestSpawned.test_collectives_can_be_watched": "passed",
            "TestSpawned.test_only_the_cpu": "skipped: It passed without using the device",
            "TestKeptRanks.test_1_passes": "passed",
            "TestKeptRanks.test_2_fails": "failure: RuntimeError: Exception in worker process",
            "TestKeptRanks.test_3_passes": "passed",
            "TestThreads.test_streams": "passed",
            "TestDTensor.test_matmul": "passed",
            "TestKeptDTensor.test_matmul": "passed",
            "TestThreadedDTensor.test_matmul": "passed",
            "TestGenericCUDA.test_sum_cuda": "passed",
        },
    )


@pytest.mark.sweep
def test_a_crash_of_any_rank_fails_the_test(tmp_path):
    expected = {"TestEndings.test_crash": "failure: RuntimeError: rank 1 ended with the exit code"}
    check(run(tmp_path, "test_crash", "-n0"), expected)


@pytest.mark.sweep
def test_a_hang_fails_the_test_and_lets_the_run_end(tmp_path):
    check(
        run(tmp_path, "test_hang", "-n0", DISTRIBUTED_TESTS_DEFAULT_TIMEOUT="40"),
        {
            "TestEndings.test_hang": "failure: RuntimeError: Process 0 terminated or timed out",
            "TestThreadEndings.test_hang": "failure: RuntimeError: Thread 1 terminated or timed",
        },
    )
    check_that_the_ranks_end(tmp_path)


@pytest.mark.sweep
def test_ranks_end_with_their_worker(tmp_path):
    results = run(tmp_path, "TestEndings and test_hang", "--hang-timeout=40")
    assert "crashed" in results["TestEndings.test_hang"]
    check_that_the_ranks_end(tmp_path)
