"""Each of torch's ways to permit TF32 reaches a driver as a flag of the launch."""

from tests.sdk.vendor import run_forking
from tests.support import once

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
            torch.empty(3, device="tenon").ceil_()
            assert latest_flags() == want, (setting, latest_flags())

        for setting, want in {SETTINGS}.items():
            join(fork(lambda: check(setting, want)))
    """
    run_forking(altered_driver, code)
