"""The real driver, on NVIDIA's own libraries, with no GPU to use."""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.builds import SITE, needs_toolkit
from tests.support import child_environment, once, run_python

pytestmark = [once, needs_toolkit]

ROOT = Path(__file__).parents[2]
DRIVER = SITE / "torch_tenon/drivers/libtenon_cuda.so"
HIDDEN = {"PYTHONPATH": str(SITE), "TENON_DRIVER": "cuda", "CUDA_VISIBLE_DEVICES": ""}


def no_gpu_message():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed.*Install the driver.*TENON_DRIVER=host"
    return 'sees no GPU with CUDA_VISIBLE_DEVICES="".*nvidia-smi.*TENON_DRIVER=host'


def output_of(*command, **settings):
    environment = child_environment(**settings)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)


@pytest.fixture(scope="module")
def toolkit():
    return json.loads(output_of(sys.executable, ROOT / "tools/gpu_check/toolkit.py").stdout)


def test_first_use_says_that_there_is_no_gpu():
    code = """
        import torch, torch_tenon
        assert not torch.tenon.is_available() and torch.ones(2).sum() == 2
        torch.ones(1, device="tenon")
    """
    assert re.search(no_gpu_message(), run_python(code, check=False, **HIDDEN).stderr)


def test_doctor_says_that_there_is_no_gpu():
    done = output_of(sys.executable, "-m", "torch_tenon", "doctor", "--json", **HIDDEN)
    assert done.returncode == 1
    assert re.search(no_gpu_message(), json.loads(done.stdout)["faults"][0])


def test_the_toolkits_stub_is_not_taken_for_a_driver(toolkit, tmp_path):
    stubs = list(Path(toolkit["home"]).glob("lib*/stubs/libcuda.so"))
    if not stubs:
        pytest.skip("this toolkit has no stub library")
    (tmp_path / "libcuda.so.1").symlink_to(stubs[0])
    [tool] = SITE.rglob("tenon-conformance")
    done = output_of(tool, "--only=driver.starts", DRIVER, LD_LIBRARY_PATH=str(tmp_path))
    assert re.search("is the toolkit's stub.*LD_LIBRARY_PATH", done.stdout)


def test_it_exports_one_symbol_and_links_nothing_of_torchs_or_nvidias():
    exported = output_of("nm", "--dynamic", "--defined-only", DRIVER).stdout
    assert re.findall(r" [A-Za-z] (\w+)", exported) == ["tenon_driver"]
    dynamic = output_of("readelf", "-d", DRIVER).stdout
    needed = " ".join(re.findall(r"NEEDED.*\[(.*)\]", dynamic))
    assert "libc.so" in needed
    assert not re.search(r"torch|c10|libnccl|libcu|libnv", needed)
    assert "path: [" not in dynamic


def test_nvidias_libraries_have_every_function_that_the_driver_looks_up(toolkit):
    sources = "".join(path.read_text() for path in (ROOT / "drivers/cuda").rglob("*.[ch]*"))
    for prefix in ("nvrtc", "cublasLt", "nccl"):
        library = next(Path(toolkit["home"]).glob(f"lib*/lib{prefix}.so.*"), None)
        if library is None:
            pytest.skip(f"the toolkit has no lib{prefix}")
        names = set(re.findall(rf"\b(?:X|TENON_\w+)\(({prefix}[A-Z]\w+)[,)]", sources))
        exported = output_of("nm", "--dynamic", "--defined-only", library).stdout
        assert len(names) > 3
        assert names <= set(re.findall(r" [TW] (\w+)", exported))
