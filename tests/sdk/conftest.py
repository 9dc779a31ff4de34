import pytest

from tests.sdk.vendor import HERE, SIM, compile_driver


@pytest.fixture(scope="session")
def altered_driver(tmp_path_factory):
    """The sim driver, changed as the variable ALTERATION says."""
    sources = [HERE / "altered_driver.c", HERE / "probe_kernels.c"]
    path = tmp_path_factory.mktemp("altered") / "libaltered.so"
    return compile_driver(path, *sources, f'-DSIM_PATH="{SIM}"', "-ldl", "-pthread")
