"""The suite runs on the driver that TENON_DRIVER names; test_other_drivers.py reruns it on sim."""

import signal

import pytest
import torch

import torch_tenon  # noqa: F401
from tests.inner_run import pytest_terminal_summary  # noqa: F401

# A shell's background job inherits an ignored SIGINT, which the tests of Ctrl-C need.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
