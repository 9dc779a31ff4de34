"""The tables of docs/kernels.md come from the code, and a kernel has one file name everywhere."""

import re
from collections import defaultdict

import pytest
import torch

from tests.docs import ROOT, assert_current
from tests.support import once
from torch_tenon import _C

pytestmark = once

_HEADER = (ROOT / "sdk/include/tenon/driver.h").read_text()
_TABLE = re.search(r"struct TenonKernels \{(.*?)\}", _HEADER, re.S)[1]
KERNELS = re.findall(r"\(\*(\w+)\)\(", _TABLE)
# A backward pass is in the file of its forward pass.
STEMS = {kernel.removesuffix("_backward") for kernel in KERNELS}


def table(heading, operators):
    rows = [f"| {heading} | Operators |", "|---|---|"]
    for key, names in operators.items():
        listed = ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: name.lstrip("_")))
        rows.append(f"| `{key}` | {listed} |")
    return "\n".join(rows)


def test_the_table_of_kernels_is_current():
    served = {kernel: set() for kernel in KERNELS}
    for overload, kernel in _C.ops.adapters().items():
        served[kernel].add(overload.partition(".")[0])
    assert all(served.values())
    assert_current("kernels.md", "kernels", table("Kernel", served))


def test_the_table_of_portable_operators_is_current():
    rows = ["| Subject | Operators |", "|---|---|"]
    for subject, overloads in _C.ops.portable_operators().items():
        # Python's operators, such as __lshift__, have named twins.
        names = {name.partition(".")[0].rstrip("_") for name in overloads if name[:2] != "__"}
        forward = sorted(name for name in names if "_backward" not in name)
        rows.append(f"| {subject} | {', '.join(f'`{name}`' for name in forward)} |")
    assert_current("kernels.md", "portable", "\n".join(rows))


def test_the_table_of_composed_operators_is_current():
    composed = defaultdict(set)
    for name in torch._C._dispatch_get_all_op_names():
        for file in re.findall(r"at ops/composite/(\w+\.cc):", torch._C._dispatch_dump(name)):
            composed[file].add(name.removeprefix("aten::"))
    files = (ROOT / "ops/composite").glob("*.cc")
    assert set(composed) == {path.name for path in files if "TORCH_LIBRARY" in path.read_text()}
    heading = "File in `ops/composite/`"
    assert_current("kernels.md", "composed", table(heading, dict(sorted(composed.items()))))


@pytest.mark.parametrize("folder", ["ops", "portable", "sdk/conformance", "drivers/sim"], ids=str)
def test_each_kernel_has_a_file_of_its_name(folder):
    files = {path.stem for path in (ROOT / folder / "kernels").glob("*.cc")}
    assert sorted(STEMS - files) == []


def test_an_adapter_is_in_the_file_of_its_kernel():
    for path in (ROOT / "ops/kernels").glob("*.cc"):
        needed = re.findall(r"TENON_KERNEL\((\w+?)(?:_backward)?\)", path.read_text())
        assert set(needed) == {path.stem} & STEMS, path.name


@pytest.mark.parametrize("driver", ["host", "cuda"])
def test_a_driver_with_few_kernels_has_such_files_too(driver):
    folder = ROOT / "drivers" / driver
    offered = re.findall(r"^    \.(\w+) = ", (folder / "driver.cc").read_text(), re.M)
    files = {path.stem for path in (folder / "kernels").glob("*.cc")}
    assert set() < STEMS.intersection(offered) <= files
