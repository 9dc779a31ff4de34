"""Where `./dev test` has put the CUDA driver, and its emulation for the CPU."""

import os
from pathlib import Path

import pytest

BUILT = Path(os.environ.get("CUDA_TEST_BUILD", ""))
SITE = BUILT / "python/cuda_site"
EMULATED = BUILT / "tests/cuda/emulated/libtenon_cuda.so"

needs_toolkit = pytest.mark.skipif(
    "CUDA_TEST_BUILD" not in os.environ,
    reason="needs a CUDA toolkit, and `./dev test` with no arguments or with tests/cuda",
)
