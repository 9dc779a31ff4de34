"""The suite runs on the driver that TENON_DRIVER names; test_other_drivers.py reruns it on sim."""

import pytest
import torch

import torch_tenon  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
