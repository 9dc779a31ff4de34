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

pytestmark = once

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
SMALL_SHM = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
VETH = "ip link add name wire type veth peer name"


def require(*command):
    """Skips the test unless this user can run the command."""
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", str(error)).strip()
        pytest.skip(f"needs util-linux, iproute2 and the privilege to make namespaces: {reason}")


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
    """Two network namespaces, joined by a wire to each other alone. Gives the way into each."""
    require("unshare", "--net", "--mount", "sh", "-c", f"{SMALL_SHM} && {VETH} other")
    with contextlib.ExitStack() as stack:
        holders = []
        for _ in range(2):
            # It lasts until its input is closed.
            command = [
                "unshare",
                "--net",
                "--mount",
                "sh",
                "-c",
                f"{SMALL_SHM} && echo && exec cat",
            ]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert stack.enter_context(holder).stdout.readline()
            holders.append(holder.pid)
        ways = [
            ["nsenter", f"--target={pid}", "--net", "--mount", f"--wd={ROOT}"] for pid in holders
        ]
        subprocess.run([*ways[0], *f"{VETH} wire netns {holders[1]}".split()], check=True)
        for number, way in enumerate(ways, 1):
            address = f"ip address add 192.0.2.{number}/24 dev wire"
            up = "ip link set dev wire up && ip link set dev lo up"
            subprocess.run([*way, "sh", "-c", f"{address} && {up}"], check=True)
        yield ways


def test_two_machines_use_gloo_between_them_and_shared_memory_within(machines, tmp_path):
    options = ["--nnodes=2", "--master-addr=192.0.2.1"]
    launchers = [[*way, *TORCHRUN, *options, f"--node-rank={n}"] for n, way in enumerate(machines)]
    results = run_job("on_two_machines", tmp_path, launchers, GLOO_SOCKET_IFNAME="wire")
    assert len(results) == 4
    assert_like_one_process([result["weights"] for result in results])
    for result in results:
        assert result["transports"] == ["gloo", "gloo", "driver"]
        assert result["large"] == (3, 3)
        [warning] = result["warnings"]
        assert re.match("Gloo will serve group 0 .* rank 2 .* another machine", warning)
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
