from pathlib import Path

import pytest

from tests.portable.opencl import OPENCL
from tests.sdk.vendor import compile_driver


@pytest.fixture(scope="session")
def altered_compiler(tmp_path_factory):
    """The OpenCL driver, changed as the variable ALTERATION says."""
    source = Path(__file__).with_name("altered_compiler.c")
    path = tmp_path_factory.mktemp("altered") / "libaltered.so"
    return compile_driver(path, source, f'-DOPENCL_PATH="{OPENCL}"', "-ldl")
