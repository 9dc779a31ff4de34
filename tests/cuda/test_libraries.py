"""Where the driver looks for NVIDIA's libraries, and what it says of those that it cannot load."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.builds import EMULATED, SITE, needs_toolkit
from tests.support import child_environment, once

pytestmark = [once, needs_toolkit]

TOOL = SITE / "torch_tenon/sdk/bin/tenon-conformance"
# Each one's folder in the wheels of CUDA 12. Those of CUDA 13 share one, but for the last two.
FOLDERS = {"cuBLASLt": "cublas", "NVRTC": "cuda_nvrtc", "cuDNN": "cudnn", "NCCL": "nccl"}


@pytest.fixture(scope="module")
def files():
    [blas] = EMULATED.parent.glob("libcublasLt.so.[0-9][0-9]")
    names = [blas.name, f"libnvrtc.so{blas.suffix}", "libcudnn.so.9", "libnccl.so.2"]
    return dict(zip(FOLDERS, names, strict=True))


def install(site):
    """The real driver, as a wheel has it."""
    (site / "torch_tenon/drivers").mkdir(parents=True)
    built = SITE / "torch_tenon/drivers/libtenon_cuda.so"
    return shutil.copy(built, site / "torch_tenon/drivers")


def damage(folder, name):
    """The message about a file that does not load shows where the driver has looked."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).touch()
    return folder / name


def start(driver, **settings):
    environment = child_environment(**{"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": "", **settings})
    command = [TOOL, "--only=driver.starts", driver]
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


@pytest.mark.parametrize("shared", [False, True], ids=["CUDA 12", "CUDA 13"])
@pytest.mark.parametrize("apart", [False, True], ids=["beside", "on PYTHONPATH"])
def test_it_finds_nvidias_wheels_and_names_each_that_fails(files, shared, apart, tmp_path):
    driver, site = install(tmp_path / "site"), tmp_path / ("other" if apart else "site")
    major = files["NVRTC"].rpartition(".")[2]
    folders = FOLDERS | dict.fromkeys(["cuBLASLt", "NVRTC"] * shared, f"cu{major}")
    paths = {name: damage(site / "nvidia" / folders[name] / "lib", files[name]) for name in files}
    said = start(driver, PYTHONPATH=f"/absent:{site}" * apart)
    ending = "-cu12" if major == "12" else f"=={major}.*"
    wheels = [f"cublas{ending}", f"cuda-nvrtc{ending}", f"cudnn-cu{major}", f"nccl-cu{major}"]
    for (name, path), wheel in zip(paths.items(), wheels, strict=True):
        cure = f"Run `pip install '?nvidia-{re.escape(wheel)}'?`"
        assert re.search(rf"there is no {name} \({re.escape(str(path))}: [^)]*\)\. {cure}", said)


def test_it_looks_beside_the_libraries_that_python_has_loaded(files, tmp_path):
    driver, site = install(tmp_path / "target"), tmp_path / "lib/site-packages"
    path = damage(site / "nvidia/nccl/lib", files["NCCL"])
    loaded = shutil.copy(EMULATED.with_name("libnvrtc-builtins.so.0.0"), site / "_C.so")
    assert str(path) not in start(driver)
    assert str(path) in start(driver, LD_PRELOAD=str(loaded))


def test_it_loads_a_toolkits_libraries_with_the_builtins(files):
    probe = [sys.executable, Path(__file__).parents[2] / "tools/gpu_check/toolkit.py"]
    home = json.loads(subprocess.check_output(probe))["home"]
    if not all(list(Path(home).glob(f"lib*/{name}")) for name in files.values()):
        pytest.skip("this toolkit lacks a library")
    said = start(SITE / "torch_tenon/drivers/libtenon_cuda.so", CUDA_HOME=home)
    assert "TENON_DRIVER=host" in said
    assert "pip install" not in said


def test_with_a_gpu_it_needs_nvrtcs_builtins_and_names_all_that_is_missing(files, tmp_path):
    driver = shutil.copy(EMULATED, tmp_path)
    for name in ("cuBLASLt", "NVRTC"):
        shutil.copy(EMULATED.with_name(files[name]), tmp_path)
    damage(tmp_path, files["NCCL"])
    missing = "no library of NVRTC's built-in functions.*nvidia-cuda-nvrtc.*there is no NCCL"
    assert re.search(missing, start(driver))
    shutil.copy(EMULATED.with_name("libnvrtc-builtins.so.0.0"), tmp_path)
    assert "1 passed, 0 failed" in start(driver)


def test_the_doctor_names_them_too(files, tmp_path):
    from torch_tenon import _doctor

    driver = install(tmp_path)
    for name in files.values():
        damage(Path(driver).parent, name)
    [line] = _doctor._driver_lines(_doctor._examine_driver(driver))
    assert sorted(re.findall(r"there is no (\w+) \([^)]*\)\. Run `pip install", line)) == sorted(
        files
    )


@pytest.mark.sweep
def test_the_doctor_passes_on_the_warnings_of_optional_libraries(files, tmp_path, monkeypatch):
    from torch_tenon import _doctor

    for library in filter(Path.is_file, EMULATED.parent.glob("lib*.so*")):
        shutil.copyfile(library, tmp_path / library.name)
    (tmp_path / files["NCCL"]).write_bytes(b"")
    monkeypatch.setenv("EMULATED_REFUSED_DEPTH", "2")
    report = _doctor._self_test(str(tmp_path / EMULATED.name))
    said = "\n".join(_doctor._self_test_lines(report))
    assert re.match("passed: .*convolution", said)
    assert "cuBLASLt does not take this call" in said
    assert re.search("there is no NCCL.*pip install nvidia-nccl", said)
