"""The host driver hides stream and pointer mistakes, so the device's tests run on sim as well."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import DRIVERS, child_environment, once

FILES = [
    "amp/test_autocast.py",
    "amp/test_grad_scaler.py",
    "device",
    "ops/test_aliasing.py",
    "ops/test_attention.py",
    "ops/test_cpu_defects.py",
    "ops/test_kernels.py",
    "ops/test_kernels_pointwise.py",
    "ops/test_kernels_training.py",
    "ops/test_like_cuda.py",
    "ops/test_long_sums.py",
    "ops/test_matmul.py",
    "ops/test_routes.py",
    "ops/test_sweep.py",
    "ops/test_widening.py",
    "patches/test_dlpack.py",
]


@once
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("marks", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "driver", ["sim1", pytest.param("sim2", marks=pytest.mark.sweep), "sim3", "unified"]
)
def test_the_device_on(driver, marks):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", marks, *FILES],
        cwd=Path(__file__).parent,
        env=child_environment(
            **DRIVERS[driver], TENON_SIM_SLOW_PRIORITY_MS="100", TENON_STAGING="quiet"
        ),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
