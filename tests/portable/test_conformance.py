"""The portable kernels conform at every group size, and the tool finds a faulty compiler."""

import os
import re
from pathlib import Path

import pytest

from tests.portable.opencl import OPENCL, needs_pocl
from tests.sdk.vendor import conformance, verdicts
from tests.support import once

pytestmark = [once, needs_pocl]

# Between them they reach every general kernel.
SAMPLE = ["reduce.argmax", "reduce.mean", "scan", "convolution_backward", "scatter*", "unscale"]


def run_checks(patterns, **settings):
    cache = Path(os.environ["POCL_CACHE_DIR"]).with_name("kernels")
    arguments = [f"--only={pattern}" for pattern in patterns]
    done = conformance("--strict", f"--cache={cache}", *arguments, OPENCL, timeout=1500, **settings)
    found = verdicts(done.stdout)
    assert set(found.values()) == {"passed"}
    return found


@pytest.mark.timeout(1600)
@pytest.mark.parametrize("group_size", ["1", "64"])
def test_a_sample_conforms(group_size):
    patterns = ["compile.describes*", "compile.shares*", *(f"portable.{name}" for name in SAMPLE)]
    assert len(run_checks(patterns, TENON_OPENCL_GROUP_SIZE=group_size)) == 10


@pytest.mark.sweep
@pytest.mark.timeout(1600)
@pytest.mark.parametrize(
    ("group_size", "float64"), [("1", "1"), ("1", "0"), ("8", "1"), ("256", "0"), ("1024", "1")]
)
def test_they_all_conform(group_size, float64):
    settings = {"TENON_OPENCL_GROUP_SIZE": group_size, "TENON_OPENCL_FLOAT64": float64}
    assert len(run_checks(["compile.*", "portable.*"], **settings)) > 80


# For each of altered_compiler.c's faults, a check that must find it, and what that must say.
FAULTS = {
    "group_size_is_odd": ("compile.describes_targets", "power of two"),
    "groups_have_16_bits": ("compile.numbers_items", "do not number each item once"),
    "barrier_does_nothing": ("compile.shares_and_waits", r"TENON_BARRIER\(\) does not wait"),
    "sums_are_reordered": ("compile.keeps_ieee_rules", "reorders sums"),
    "log_is_lost": ("compile.reports_errors", "does not give the compiler's log"),
    "threads_share_arguments": ("compile.launches_from_threads", "each other's arguments"),
    "none": ("portable.scan", "did not compile"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_compiler_fails(altered_compiler, fault):
    check, complaint = FAULTS[fault]
    settings = {"ALTERATION": fault, "REFUSED": "#define SCAN", "TENON_OPENCL_GROUP_SIZE": "64"}
    done = conformance("--only", check, altered_compiler, check=False, **settings)
    assert (done.returncode, verdicts(done.stdout)[check]) == (1, "FAILED"), done.stdout
    assert re.search(complaint, done.stdout)
