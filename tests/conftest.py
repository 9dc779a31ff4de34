"""The suite runs on the driver that TENON_DRIVER names; test_other_drivers.py reruns it on sim."""

import signal

import pytest
import torch

import torch_tenon  # noqa: F401
from tests.inner_run import pytest_terminal_summary  # noqa: F401
from tests.support import ON_CUDA

# A shell's background job inherits an ignored SIGINT, which the tests of Ctrl-C need.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _exact_convolutions(request):
    """torch permits TF32 in them by default. The CUDA driver's own tests see that default."""
    if not ON_CUDA or request.path.parent.name == "cuda":
        yield
        return
    # torch.backends refuses once torch's own test utilities have been imported.
    torch._C._set_cudnn_allow_tf32(False)
    yield
    torch._C._set_cudnn_allow_tf32(True)
