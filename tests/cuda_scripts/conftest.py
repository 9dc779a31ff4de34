import pytest

from torch_tenon import patches


@pytest.fixture
def as_cuda():
    patches.apply("cuda_scripts")
    yield
    patches.revert("cuda_scripts")
