"""The cores and the processor time that Linux allows this process."""

import dataclasses
import math
from collections.abc import Iterator, Set
from pathlib import Path, PurePosixPath

Cpus = frozenset[int]
"""Logical CPUs, as an affinity mask numbers them."""


@dataclasses.dataclass(frozen=True)
class Machine:
    nodes: tuple[tuple[Cpus, ...], ...]
    """The physical cores of each NUMA node. Those that share a cache are next to each other."""
    quota: float = math.inf
    """How many CPUs' worth of time the cgroups allow."""


def _read(path: Path) -> str:
    """Kernels and sandboxes differ in the files that they have."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _read_lines(path: Path) -> list[str]:
    """A folder's name may hold other characters at which `splitlines` would cut."""
    return [line for line in _read(path).split("\n") if line]


def _read_cpus(path: Path) -> Cpus:
    ranges = (part.split("-") for part in _read(path).split(",") if part)
    return frozenset(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups and of their ancestors, whose limits apply too."""
    memberships = [line.split(":", 2) for line in _read_lines(root / "proc/self/cgroup")]
    # Version 2 has one hierarchy, which names no controller.
    paths = {name: path for _, names, path in memberships for name in names.split(",")}
    for line in _read_lines(root / "proc/self/mountinfo"):
        _, _, _, top, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options.split(",")):
            path = PurePosixPath(paths.get("" if kind == "cgroup2" else "cpu", "/"))
            # A container may have only its own part of the hierarchy mounted.
            below = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
            yield from (root / mount[1:] / each for each in (below, *below.parents))


def _quota(cgroup: Path) -> float:
    match _read(cgroup / "cpu.max").split() or [
        _read(cgroup / f"cpu.cfs_{name}_us") for name in ("quota", "period")
    ]:
        case [time, period] if time.isdecimal() and period.isdecimal():
            return int(time) / int(period)
    return math.inf


def read_machine(allowed: Set[int], root: Path = Path("/")) -> Machine:
    """`allowed` is the affinity mask, and `root` the folder that holds proc/ and sys/."""
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(file.parent.name.removeprefix("node"))
        for file in system.glob("node/node*/cpulist")
        for cpu in _read_cpus(file)
    }
    nodes: dict[int, dict[Cpus, tuple[int, int]]] = {}
    for cpu in allowed:
        folder = system / f"cpu/cpu{cpu}"
        core = _read_cpus(folder / "topology/thread_siblings_list") & allowed | {cpu}
        level_3 = min(_read_cpus(folder / "cache/index3/shared_cpu_list"), default=0)
        nodes.setdefault(node_of.get(cpu, 0), {})[core] = level_3, min(core)
    return Machine(
        tuple(tuple(sorted(cores, key=cores.__getitem__)) for _, cores in sorted(nodes.items())),
        min(map(_quota, _cgroups(root)), default=math.inf),
    )


def has_memory_policy() -> bool:
    """As `numactl --membind` or `--interleave` sets. The first mapping shows the process's."""
    try:
        with open("/proc/self/numa_maps", "rb") as mappings:
            return mappings.readline().split()[1:2] not in ([], [b"default"], [b"local"])
    except OSError:
        return False
