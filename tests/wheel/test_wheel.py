"""The wheel, built from the action cache. check_torch_versions.py tries it without conda."""

import base64
import csv
import hashlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import torch_tenon
from tests.cuda.test_messages import no_gpu_message
from tests.support import BUILD_PREFIX, once, run_python

pytestmark = [once, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2].resolve()
SYSTEM = r"(libc|libm|libdl|librt|libpthread|libgcc_s|libstdc\+\+|ld-linux[-\w]*)\.so\.\d+"
TORCH = r"lib(torch|torch_cpu|torch_python|c10)\.so|libgomp\.so\.1"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    settings = {**os.environ, "PYTHONPATH": "", **BUILD_PREFIX}
    build = [sys.executable, "-B", ROOT / "bazel/wheel/tenon_backend.py", dist]
    return subprocess.check_output(build, env=settings, text=True).strip()


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    """The folder that pip has installed it in."""
    site = tmp_path_factory.mktemp("a site")
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True)
    return site


def files_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in files}


def test_it_requires_its_torch_and_autoloads(site):
    (package,) = importlib.metadata.distributions(path=[str(site)])
    assert (package.name, package.version) == ("torch-tenon", torch_tenon.__version__)
    assert package.requires == [f"torch=={'.'.join(torch.__version__.split('.')[:2])}.*", "numpy"]
    assert [entry.group for entry in package.entry_points] == ["torch.backends"]


def test_it_has_the_whole_package_its_types_and_the_notices(site):
    assert files_of(Path(torch_tenon.__file__).parent) <= files_of(site / "torch_tenon")
    assert {Path("py.typed"), Path("_C.pyi")} <= files_of(site / "torch_tenon")
    (licenses,) = site.glob("*.dist-info/licenses")
    assert re.search("oneDNN.*Highway", (licenses / "NOTICE").read_text(), re.DOTALL)
    assert "Intel Corporation" in (licenses / "onednn/LICENSE").read_text()
    assert (licenses / "onednn/THIRD-PARTY-PROGRAMS").is_file()


def test_its_record_lists_and_hashes_every_file(wheel):
    with zipfile.ZipFile(wheel) as archive:
        *names, record = archive.namelist()
        rows = list(csv.reader(archive.read(record).decode().splitlines()))
        assert [row[0] for row in rows] == [*names, record]
        for name, digest, _ in rows[:-1]:
            found = base64.urlsafe_b64encode(hashlib.sha256(archive.read(name)).digest())
            assert digest == f"sha256={found.decode().rstrip('=')}"


def test_it_names_no_folder_of_this_machine(site):
    folders = [sys.prefix, f"{ROOT}/", "/execroot/"]
    folders += [str(Path(prefix).parents[1]) for prefix in BUILD_PREFIX.values()]
    for name in files_of(site):
        data = (site / name).read_bytes()
        assert not [folder for folder in folders if folder.encode() in data], name


def test_its_binaries_need_only_each_other_torch_and_the_system(site):
    binaries = [
        site / name for name in files_of(site) if (site / name).read_bytes()[:4] == b"\x7fELF"
    ]
    assert len(binaries) >= 6
    for path in binaries:
        dynamic = subprocess.check_output(["readelf", "-d", path], text=True)
        for folders in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", dynamic):
            assert all(folder.startswith("$ORIGIN") for folder in folders.split(":")), path
        for needed in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic):
            known = re.fullmatch(f"{SYSTEM}|{TORCH}", needed) or path.with_name(needed).exists()
            assert known, f"{path} needs {needed}"


def test_it_has_the_opencl_driver_which_links_no_opencl(site):
    driver = site / "torch_tenon/drivers/libtenon_opencl.so"
    dynamic = subprocess.check_output(["readelf", "-dW", "--dyn-syms", driver], text=True)
    assert " tenon_driver" in dynamic
    assert not re.search(r"libOpenCL|libclblast| UND (cl[A-Z]|CLBlast)", dynamic)


def test_it_has_the_cuda_driver_if_there_is_a_toolkit(site):
    probe = subprocess.run(
        [sys.executable, ROOT / "tools/gpu_check/toolkit.py"], capture_output=True
    )
    driver = site / "torch_tenon/drivers/libtenon_cuda.so"
    assert driver.exists() == (probe.returncode == 0)
    if not driver.exists():
        return
    toolkit = json.loads(probe.stdout)
    assert not [each for each in toolkit["includes"] if each.encode() in driver.read_bytes()]
    notices = list(site.glob("*.dist-info/licenses/cudnn_frontend/LICENSE*"))
    assert bool(notices) == toolkit["has_cudnn"]
    code = "import torch; torch.ones(1, device='tenon')"
    settings = {"PYTHONPATH": str(site), "TENON_DRIVER": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    assert re.search(no_gpu_message(), run_python(code, check=False, **settings).stderr)


def test_it_trains_from_where_it_was_installed(site):
    code = """
        import torch

        x = torch.randn(64, 64)
        weight = x.to("tenon").requires_grad_()
        (weight @ weight).sum().backward()
        torch.testing.assert_close(weight.grad.cpu(), x.sum(0)[:, None] + x.sum(1))
        print(open("/proc/self/maps").read())
    """
    maps = run_python(code, PYTHONPATH=str(site), TENON_DRIVER="host").stdout
    assert f"{site}/torch_tenon/drivers/libtenon_host.so" in maps
    assert "/execroot/" not in maps
    assert len(set(re.findall(r"/\S*/lib[gi]?omp\S*", maps))) == 1
