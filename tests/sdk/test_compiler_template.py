"""What `sdk new --compiler` writes, as a vendor uses it."""

import re
import shutil

import pytest

from tests.sdk.vendor import SDK, conformance, run, tenon, verdicts
from tests.support import once, run_python
from torch_tenon import _sdk

pytestmark = [once, pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    project = tmp_path_factory.mktemp("vendor") / "acme"
    tenon("sdk", "new", "--compiler", "acme", cwd=project.parent)
    run("cmake", "-B", "build", "-DCMAKE_C_FLAGS=-Werror", cwd=project)
    run("cmake", "--build", "build", cwd=project)
    return project / "build/libtenon_acme.so"


def test_each_edit_fits_the_template_once():
    for name, old, _ in _sdk._COMPILER_EDITS:
        assert (SDK / "template" / name).read_text().count(old) == 1, (name, old)


def test_it_is_a_conforming_compiler_of_the_given_name(driver):
    exported = re.findall(r" [A-Z] (\w+)", run("nm", "-D", "--defined-only", driver).stdout)
    assert exported == ["tenon_driver"]
    assert "mychip" not in (driver.parents[1] / "compiler.c").read_text()
    done = conformance("--only=compile.*", driver)
    assert "acme 0.1.0, ABI 1.1" in done.stdout
    assert set(verdicts(done.stdout).values()) == {"passed"}


@pytest.fixture
def settings(driver, tmp_path):
    return {"TENON_DRIVER": str(driver), "TENON_STAGING": "error", "TENON_CACHE_DIR": str(tmp_path)}


def test_it_computes_with_no_kernel_of_its_own(settings):
    code = """
        import torch

        x = torch.randn(5, 5)
        y = x.to("tenon")
        torch.testing.assert_close((y @ y).tanh().cpu(), (x @ x).tanh())
    """
    run_python(code, **settings)


@pytest.mark.sweep
def test_it_trains_with_no_kernel_of_its_own(settings):
    run_python((SDK / "examples/train.py").read_text(), **settings)


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_the_kernels_that_torch_compile_writes_are_cpp_too(settings):
    code = """
        import torch
        from tests.compile.portable import test_kernels as kernels

        kernels.test_the_functions_that_are_series_are_accurate_everywhere()
        kernels.test_reductions_of_any_size((3, 100_003), 1)
        kernels.test_reductions_of_any_size((70_001, 37), 0)
        kernels.test_integers_wrap_and_divide_as_in_torch(torch.int8)
        kernels.test_moving_elements_keeps_their_bits()
        kernels.test_random_numbers_have_their_distributions()
        kernels.test_an_index_out_of_range_is_reported_and_touches_nothing()
        kernels.check(lambda x: (x.tanh() % 0.3, x.var(), x.signbit()), torch.randn(99).double())
    """
    run_python(code, timeout=1500, **settings)
