"""Counts the calls that a library should have served, and that something slower did."""

import collections
import re
from collections.abc import Iterable

import torch

# The operators that cuBLASLt and cuDNN are meant to serve.
FAMILIES = {
    "matmul": r"aten::(mm|addmm|bmm|baddbmm|_scaled_mm\w*)(\..*)?",
    "convolution": r"aten::convolution(_backward)?(\..*)?",
    "attention": r"aten::\w*attention\w*(\..*)?",
}


def fallbacks(expected: Iterable[str] = ()) -> list[str]:
    """Since the statistics were reset. A library must have served each `expected` family."""
    found, served = [], collections.Counter[str]()
    for row in torch.get_device_module("tenon").op_stats():
        families = [name for name, pattern in FAMILIES.items() if re.fullmatch(pattern, row.op)]
        if row.route != "driver" or (families and row.portable):
            found.append(f"{row.op} was {'portable' if row.portable else row.route} x{row.calls}")
        else:
            served.update(families)
    return sorted(found) + [f"no library ran any {name}" for name in expected if not served[name]]
