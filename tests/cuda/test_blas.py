"""The CUDA driver's products on the emulated cuBLASLt, as on several kinds of GPU."""

import pytest

from tests.cuda.builds import EMULATED, needs_toolkit
from tests.docs import ROOT
from tests.inner_run import run_pytest
from tests.support import child_environment, once, run_python

pytestmark = [once, needs_toolkit]

GPUS = {
    "Hopper": {},
    "Hopper with CUDA 12.8": {"EMULATED_BLAS_VERSION": "120804"},
    "Ampere": {"EMULATED_CAPABILITY": "8"},
    "Blackwell": {"EMULATED_CAPABILITY": "10"},
}


@pytest.mark.sweep
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("gpu", GPUS)
def test_the_tests_for_a_gpu_pass(gpu):
    environment = child_environment(TENON_DRIVER=str(EMULATED), TENON_STAGING="quiet", **GPUS[gpu])
    chosen = [] if gpu == "Hopper" else ["-k", "float8_product or refuses"]
    run = run_pytest(
        "tests/cuda/test_device_matmul.py", *chosen, folder=ROOT, environment=environment
    )
    run.require_success()
    run.require_only_skips([])


def test_tf32_and_a_float8_product_that_cublaslt_refuses():
    done = run_python(
        """
        import torch, torch_tenon

        x = torch.tensor([[1 + 2.0**-12] * 2] * 2).to("tenon")
        for name, want in (("highest", 2 + 2.0**-10), ("high", 2), ("highest", 2 + 2.0**-10)):
            torch.set_float32_matmul_precision(name)
            assert abs((x @ x).cpu()[0, 0] - want) < 1e-6, name

        one = torch.ones(()).to("tenon")
        for depth, portable in ((96, False), (112, True)):
            x = torch.ones(16, depth).to(torch.float8_e4m3fn).to("tenon")
            torch.tenon.reset_op_stats()
            got = torch._scaled_mm(x, x.T, one, one, out_dtype=torch.float32)
            assert [row.portable for row in torch.tenon.op_stats()] == [portable]
            assert (got.cpu() == depth).all()
        """,
        TENON_DRIVER=str(EMULATED),
    )
    assert "no algorithm for these float8 matrices" in done.stderr
