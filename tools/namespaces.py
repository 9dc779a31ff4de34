"""Two network namespaces that stand in for machines, for the tests and the benchmarks."""

import contextlib
import ctypes
import dataclasses
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

INTERFACE = "wire"
_ROOT = Path(__file__).parents[1]
_UNSHARE = ["unshare", "--net", "--mount", "sh", "-c"]
_VETH = f"ip link add name {INTERFACE} type veth peer name"


@dataclasses.dataclass(frozen=True)
class Machine:
    holder: int
    """A process that lives in it."""

    def prefix(self) -> list[str]:
        """Runs the command that follows it on this machine, in the checkout's root."""
        return ["nsenter", f"--target={self.holder}", "--net", "--mount", f"--wd={_ROOT}"]

    def run(self, script: str) -> None:
        subprocess.run([*self.prefix(), "sh", "-c", script], check=True)

    def enter(self) -> None:
        """Moves this thread, and those that it will start, to this machine's network."""
        with Path(f"/proc/{self.holder}/ns/net").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE

    def bytes_sent(self) -> int:
        """To the other machine, by the interface's counter."""
        table = Path(f"/proc/{self.holder}/net/dev").read_text()
        return int(table.partition(f" {INTERFACE}:")[2].split()[8])


def obstacle(*command: str) -> str:
    """Why this user cannot run the command, by default one that makes a machine. Else empty."""
    try:
        command = command or (*_UNSHARE, f"{_VETH} other")
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", str(error)).strip()
        return f"needs util-linux, iproute2 and the privilege to make namespaces: {reason}"
    return ""


@contextlib.contextmanager
def two_machines() -> Iterator[list[Machine]]:
    """They have the addresses 192.0.2.1 and 192.0.2.2, and a wire to each other alone."""
    with contextlib.ExitStack() as stack:
        machines = []
        for _ in range(2):
            # It lasts until its input is closed.
            command = [*_UNSHARE, "echo && exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            if holder.stdout is None or not holder.stdout.readline():
                raise RuntimeError("unshare could not make a network namespace")
            machines.append(Machine(holder.pid))
        machines[0].run(f"{_VETH} {INTERFACE} netns {machines[1].holder}")
        for number, machine in enumerate(machines, 1):
            machine.run(f"ip address add 192.0.2.{number}/24 dev {INTERFACE}")
            machine.run(f"ip link set dev {INTERFACE} up && ip link set dev lo up")
        yield machines
