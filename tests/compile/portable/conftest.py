import pytest
import torch


@pytest.fixture(autouse=True)
def _afresh():
    yield
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
