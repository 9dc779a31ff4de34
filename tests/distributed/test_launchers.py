"""Jobs under torchrun, and in namespaces that stand in for machines and containers."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import ranks
from tests.distributed import jobs
from tests.distributed.training import assert_like_one_process
from tests.support import child_environment, once
from tools import namespaces

pytestmark = once

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
SMALL_SHM = "mount -t tmpfs -o size=64m tmpfs /dev/shm"


def require(*command):
    """Skips the test unless this user can run the command."""
    if reason := namespaces.obstacle(*command):
        pytest.skip(reason)


def stop(launcher):
    """torchrun needs the chance to end its ranks, and unshare ignores that request."""
    launcher.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        launcher.wait(40)
    launcher.kill()


def run_job(job, folder, launchers, **settings):
    """Runs it under all the launchers at once, and returns the results that the ranks saved."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("a"))
        processes = []
        for launcher in launchers:
            process = subprocess.Popen(
                [*launcher, "-m", "tests.distributed.jobs", job, folder],
                cwd=ROOT,
                env=child_environment(**settings),
                stdout=log,
                stderr=log,
            )
            processes.append(stack.enter_context(process))
            stack.callback(stop, process)
        codes = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            codes = {process.wait(280) for process in processes}
    assert codes == {0}, (folder / "log").read_text()[-8000:]
    return [torch.load(path) for path in sorted(folder.glob("*.pt"))]


@pytest.fixture
def machines():
    """Gives the way into each of two."""
    require()
    require("unshare", "--mount", "sh", "-c", SMALL_SHM)
    with namespaces.two_machines() as pair:
        for machine in pair:
            machine.run(SMALL_SHM)
        yield [machine.prefix() for machine in pair]


def test_two_machines_use_gloo_between_them_and_shared_memory_within(machines, tmp_path):
    options = ["--nnodes=2", "--master-addr=192.0.2.1"]
    launchers = [[*way, *TORCHRUN, *options, f"--node-rank={n}"] for n, way in enumerate(machines)]
    results = run_job("on_two_machines", tmp_path, launchers, GLOO_SOCKET_IFNAME="wire")
    assert len(results) == 4
    assert_like_one_process([result["weights"] for result in results])
    for result in results:
        assert result["transports"] == ["driver+gloo", "gloo", "driver"]
        assert result["large"] == (3, 3)
        assert result["warnings"] == []
    for rank in (0, 1, 3):
        named = r"all_reduce #\d+ on group 0: no word from rank 2: timed out after 2 s"
        assert re.search(named, results[rank]["stall"])


def test_a_send_that_succeeded_arrives_over_a_slow_wire_after_its_group_has_gone(
    machines, tmp_path
):
    require(*machines[0], "sh", "-c", "tc qdisc add dev wire root tbf rate 4mbit burst 4k limit 8k")
    launchers = [[*way, "env", f"RANK={n}", sys.executable] for n, way in enumerate(machines)]
    settings = {"GLOO_SOCKET_IFNAME": "wire", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    _, received = run_job("sends_and_leaves", tmp_path, launchers, **settings)
    assert received["sums"] == [0, 8000, 16000, 24000] * 3


def test_containers_that_share_only_their_network_still_share_memory(tmp_path):
    container = ["unshare", "--mount", "--ipc", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]
    container += [f'{SMALL_SHM} && exec "$@"', "sh"]
    require(*container, "true")
    launchers = [[*container, "env", f"RANK={rank}", sys.executable] for rank in range(2)]
    [result] = run_job("in_two_containers", tmp_path, launchers, WORLD_SIZE="2", LOCAL_RANK="0")
    assert (result["transport"], result["large"], result["warnings"]) == ("driver", (3, 3), [])
    assert "rank 1 has exited or was killed" in result["death"]


def test_a_restarted_job_ends_as_an_undisturbed_one(tmp_path):
    want = ranks.run(jobs.with_checkpoints, tmp_path / "undisturbed", driver="host")[0]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    results = run_job("with_checkpoints", tmp_path, [[*TORCHRUN, *meeting, "--max-restarts=1"]])
    assert [(each["first"], each["loss"]) for each in results] == [(2, want["loss"])] * 2
    assert_like_one_process([each["weights"] for each in results], steps=range(jobs.RESTART_STEPS))
