"""For tests that start processes on the OpenCL driver."""

import os

import pytest

from tests.sdk.vendor import SIM

OPENCL = SIM.with_name("libtenon_opencl.so")
needs_pocl = pytest.mark.skipif(
    "POCL_CACHE_DIR" not in os.environ, reason="needs the PoCL of ./dev test"
)
