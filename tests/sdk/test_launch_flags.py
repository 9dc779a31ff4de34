"""Each of torch's ways to permit TF32 reaches a driver as a flag of the launch."""

import pytest

from tests.sdk.vendor import run_forking
from tests.support import DRIVERS, once, run_python

pytestmark = once

MATMUL, CONVOLUTION = 2, 4

# As on CUDA, convolutions start with the permission and products without it.
SETTINGS = {
    "pass": CONVOLUTION,
    "torch.set_float32_matmul_precision('high')": MATMUL | CONVOLUTION,
    "torch.set_float32_matmul_precision('medium')": MATMUL | CONVOLUTION,
    "backends.cuda.matmul.allow_tf32 = True": MATMUL | CONVOLUTION,
    "backends.cuda.matmul.fp32_precision = 'tf32'": MATMUL | CONVOLUTION,
    "backends.fp32_precision = 'tf32'": MATMUL | CONVOLUTION,
    "backends.fp32_precision = 'tf32'; backends.cuda.matmul.fp32_precision = 'ieee'": CONVOLUTION,
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = False": MATMUL,
    "backends.cudnn.allow_tf32 = False": 0,
    "backends.cudnn.conv.fp32_precision = 'ieee'": 0,
    "backends.cudnn.rnn.fp32_precision = 'ieee'": CONVOLUTION,
    "backends.mkldnn.matmul.fp32_precision = 'bf16'": CONVOLUTION,
}


def test_the_settings_for_tf32(altered_driver):
    code = f"""
        import ctypes
        from torch import backends

        load("probes")
        latest_flags = ctypes.CDLL(os.environ["LIBRARY"]).LatestFlags

        def check(setting, want):
            exec(setting)
            torch.ops.sim.two_results(*torch.empty(2, 3, device="tenon"))
            assert latest_flags() == want, (setting, latest_flags())

        for setting, want in {SETTINGS}.items():
            join(fork(lambda: check(setting, want)))
    """
    run_forking(altered_driver, code)


@pytest.mark.parametrize("driver", ["sim3", pytest.param("host", marks=pytest.mark.sweep)])
def test_a_driver_without_tf32_gives_the_same_bits(driver):
    """This sim is of ABI 1.0, and fails a launch with a flag that is newer."""
    code = """
        import torch, torch_tenon
        import torch.nn.functional as F

        x = torch.randn(2, 2, 64, 64).to("tenon")
        results = []
        for name in ("highest", "high", "medium"):
            torch.set_float32_matmul_precision(name)
            attended = F.scaled_dot_product_attention(x, x, x)
            results.append([x @ x, x.half() @ x.half(), F.conv2d(x, x[..., :3, :3]), attended])
        torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    """
    run_python(code, **DRIVERS[driver])
