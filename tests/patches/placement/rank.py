"""A rank that reports its place. Its arguments are a folder, and code to run before the import."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

if __name__ == "__main__":
    exec(sys.argv[2])

from torch_tenon import patches
from torch_tenon.patches._placement import _machine, _rank


def place():
    return [torch.get_num_threads(), sorted(os.sched_getaffinity(0))]


def status():
    return next([each.state, each.detail] for each in patches.status() if each.name == "placement")


def masks():
    threads = os.listdir("/proc/self/task")
    return sorted({tuple(sorted(os.sched_getaffinity(int(each)))) for each in threads})


class Places(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield json.dumps(place())


def apply_on_the_described_machine():
    """Each real CPU stands for a node of two cores."""
    cpus = sorted(os.sched_getaffinity(0))
    nodes = tuple((frozenset({cpu}),) * 2 for cpu in cpus)
    machine = _machine.Machine(nodes, float(os.environ.get("QUOTA", "inf")))
    with mock.patch.object(_rank, "read_machine", return_value=machine):
        patches.apply("placement")


def main(folder):
    if os.environ.pop("TENON_DISABLE_PATCHES", None):
        assert status()[0] == "disabled"
        apply_on_the_described_machine()
    report = {"place": place(), "status": status()}
    x = torch.ones(512, 512, device="tenon")
    assert (x @ x).sum().item() == 512**3
    report["masks"] = masks()
    if os.environ.get("IN_FULL"):
        torch.distributed.init_process_group("tenon")
        torch.distributed.all_reduce(x, async_op=True).wait()
        assert x.sum().item() == 2 * 512**2
        torch.distributed.destroy_process_group()
        with torch.multiprocessing.get_context("fork").Pool(1) as pool:
            report["forked"] = pool.apply(place)
        for method in ("fork", "spawn"):
            loader = torch.utils.data.DataLoader(
                Places(), None, num_workers=1, multiprocessing_context=method
            )
            report[f"{method} worker"] = json.loads(*loader)
        with patches.disabled("placement"):
            report["reverted"] = [*place(), masks()]
        report["again"] = place()
        torch.set_num_threads(3)
        with patches.disabled("placement"):
            report["chosen later"] = [torch.get_num_threads()]
        report["chosen later"].append(torch.get_num_threads())
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
