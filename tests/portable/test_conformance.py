"""The portable kernels conform at every group size."""

import os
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
