"""NVIDIA's NVRTC compiles the portable kernels, and Inductor's, for sm_80 and sm_90.

The emulation hands it each kernel that these runs need, and then runs that kernel on the CPU, in
blocks of a GPU's size. A kernel that it rejects leaves its operator to the CPU, which fails a test.
"""

import os
from pathlib import Path

import pytest

from tests.cuda.builds import EMULATED, needs_toolkit
from tests.inner_run import run_pytest
from tests.portable.opencl import needs_pocl
from tests.sdk.vendor import conformance, verdicts
from tests.support import child_environment, once, run_python
from tests.test_other_drivers import OTHER_TORCH, ROOT
from tools.gpu_check import toolkit

pytestmark = [once, needs_toolkit]


@pytest.fixture(scope="module")
def settings():
    found = toolkit.find()
    library = next(Path(found.home).glob(f"lib*/libnvrtc.so.{found.major}"), None)
    if library is None:
        pytest.skip("this toolkit has no NVRTC")
    return {
        "TENON_DRIVER": str(EMULATED),
        "TENON_STAGING": "quiet",
        "TENON_CUDA_DRAW_ON_GPU": "1",
        "EMULATED_REAL_NVRTC": str(library),
    }


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    ("paths", "marks"),
    [
        (["tests/portable/ops", "tests/portable/test_kernels.py"], "not sweep"),
        (["tests/compile/portable/test_kernels.py"], "not sweep"),
        pytest.param(["tests/custom/test_kernels.py"], "", marks=pytest.mark.sweep),
        pytest.param(
            ["tests/portable/test_training.py", "tests/compile/portable"],
            "",
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["portable", "inductor", "users", "models and samples"],
)
def test_it_compiles_the_kernels_of(paths, marks, settings, request):
    environment = child_environment(**settings)
    run = run_pytest("-m", marks, *paths, folder=ROOT, environment=environment)
    run.show_in_summary(request)
    run.require_success()
    run.require_only_skips(OTHER_TORCH)
    run.require_each_to_run(paths, excuses=[])
    assert "did not compile" not in run.output


@needs_pocl  # For its folder alone.
@pytest.mark.timeout(1600)
def test_it_compiles_the_table_of_kernels(settings):
    cache = Path(os.environ["POCL_CACHE_DIR"]).with_name("kernels")
    checks = ["--only=compile.*", "--only=portable.*"]
    done = conformance("--strict", f"--cache={cache}", *checks, EMULATED, timeout=1500, **settings)
    found = verdicts(done.stdout)
    assert set(found.values()) == {"passed"}
    assert len(found) > 80


@pytest.mark.sweep
def test_a_fused_softmax_subtracts_the_very_products_whose_maximum_it_took(settings, tmp_path):
    """Unless it is told not to, NVRTC multiplies and subtracts with one rounding."""
    code = """
        import torch, torch_tenon

        def tempered(scores, warmth):
            return (scores * warmth).softmax(-1)

        scores, warmth = torch.full((4, 40), -1e30), torch.linspace(0.3, 0.8, 40)
        got = torch.compile(tempered)(scores.to("tenon"), warmth.to("tenon"))
        torch.testing.assert_close(got.cpu().double(), tempered(scores.double(), warmth))
    """
    run_python(code, **settings, TENON_CACHE_DIR=str(tmp_path))


def test_a_kernel_that_only_the_cpus_compiler_takes_is_caught(settings):
    code = """
        import torch, torch_tenon
        source = "int on_host() { return 1; } TENON_KERNEL void tenon_main(int x) { on_host(); }"
        assert not torch_tenon._C.compile.PortableKernel("trial", source, []).compile(0)
    """
    assert "NVIDIA's NVRTC, with --gpu-architecture=sm_80" in run_python(code, **settings).stderr
