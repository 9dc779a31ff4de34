"""Named kernels, on the sim driver with those of probe_kernels.c, in a process of their own."""

import re
import sys

from tests.sdk.vendor import HERE, run
from tests.support import once

UNUSABLE = {
    "aten::no_such_operator": "this torch has no operator",
    "aten::sinh.out": "`input` does not fit",
    "aten::hypot.out": "lacks the argument `other`",
    "aten::copy_": "only Tenon can serve",
    "aten::sort": "lacks an argument for a result",
    "allocates": "must write its results to arguments",
    "malformed": "expected )",
}


@once
def test_named_kernels(altered_driver):
    cases = ["-m", "pytest", "-q", "--capture=sys", HERE / "named_kernel_cases.py"]
    done = run(sys.executable, *cases, TENON_DRIVER=str(altered_driver), ALTERATION="probes")
    warnings = re.findall(r"sim driver's kernel `([\w:.]+)\(.*` is not used: (.*)", done.stderr)
    assert len(warnings) == len(UNUSABLE)
    for name, text in warnings:
        assert UNUSABLE[name] in text
    assert "Overriding" not in done.stderr
