"""The check for a machine with a GPU, as far as one without can take it."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.cuda.builds import EMULATED, SITE, needs_toolkit
from tests.cuda.test_messages import no_gpu_message
from tests.support import child_environment, once
from tools.gpu_check.parts import PARTS

pytestmark = [once, needs_toolkit]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "tenon-gpu.tar.gz"
    subprocess.run([ROOT / "dev", "gpu-bundle", path], check=True)
    return path


@pytest.fixture
def bundle(archive, tmp_path):
    subprocess.run(["tar", "-xzf", archive], cwd=tmp_path, check=True)
    return tmp_path / "tenon-gpu"


def check(folder, *arguments, **settings):
    """In the checkout, it takes the plugin from PYTHONPATH."""
    settings["PYTHONPATH"] = str(SITE) if folder == ROOT else ""
    return subprocess.run(
        [sys.executable, "-m", "tools.gpu_check.on_gpu", *arguments],
        cwd=folder,
        env=child_environment(CXXFLAGS=os.environ.get("CXXFLAGS", "-O0"), **settings),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def packed(report, name):
    with tarfile.open(report) as archive:
        return archive.extractfile(f"tenon-gpu-report/{name}").read().decode()


def test_it_asks_for_a_gpu_and_still_packs_a_report(tmp_path):
    done = check(ROOT, "--logs", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert re.search(no_gpu_message(), done.stdout)
    assert re.search(no_gpu_message(), packed(tmp_path / "report.tar.gz", "summary.txt"))


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_a_fall_back_fails_the_speed_check_and_leaves_the_profiles(tmp_path):
    options = ["--rehearse", EMULATED, "--only=speed", "--logs", tmp_path]
    done = check(ROOT, *options, EMULATED_REFUSED_DEPTH="128")
    assert done.returncode == 1, done.stdout
    assert re.search(r"FAILED transformer: .*aten::addmm\S* was portable x5", done.stdout)
    assert "passed convolutional: " in done.stdout
    log = packed(tmp_path / "report.tar.gz", "speed-transformer.log")
    assert "cuBLASLt does not take this call" in log
    assert log.count("One step by operator and kernel") == 2


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_the_bundle_is_small_and_needs_a_toolkit_only_to_build_again(archive, bundle, tmp_path):
    assert archive.stat().st_size < 40e6
    done = check(bundle, "--build=driver", CUDA_HOME=str(tmp_path))
    assert done.returncode == 2
    assert re.search("no CUDA toolkit.*set CUDA_HOME", done.stdout)
    driver = bundle / "bundled/site/torch_tenon/drivers/libtenon_cuda.so"
    shipped = driver.read_bytes()
    for options, settings in [([], {"CUDA_HOME": str(tmp_path)}), (["--build=driver"], {})]:
        done = check(bundle, *options, CUDA_VISIBLE_DEVICES="", **settings)
        assert done.returncode == 2
        assert re.search(no_gpu_message(), done.stdout.rpartition("no check can run")[2])
    assert driver.read_bytes() != shipped


@pytest.mark.sweep
@pytest.mark.timeout(3600)
def test_a_plugin_for_another_torch_is_built_again_and_travels_in_the_report(bundle, tmp_path):
    package, report = bundle / "bundled/site/torch_tenon", tmp_path / "report.tar.gz"
    options = ["--rehearse", EMULATED, "--only=smoke", "--again", "--report", report]
    for logs, more in {"first": [], "second": ["--resume", report]}.items():
        (package / "_build.py").write_text('TORCH_VERSION = "2.0.0"\n')
        (package / "_C.so").write_bytes(b"")
        done = check(bundle, *options, "--logs", tmp_path / logs, *more)
        assert done.returncode == 0, done.stdout
        assert ("Building the plugin" in done.stdout) == (logs == "first")


@pytest.mark.sweep
@pytest.mark.timeout(3600)
def test_every_check_passes_in_a_rehearsal(bundle, tmp_path):
    """In two runs, of which the second has only the first one's report."""
    report = tmp_path / "report.tar.gz"
    options = ["--rehearse", EMULATED, "--report", report]
    first = check(bundle, *options, "--minutes=1", "--logs", tmp_path / "first")
    assert first.returncode == 3, first.stdout
    done = check(bundle, *options, "--resume", report)
    assert done.returncode == 0, done.stdout + packed(report, "failures.txt")
    assert re.findall(r"^passed  (\w+)", done.stdout, re.MULTILINE) == list(PARTS)
    assert packed(report, "smoke-kernels.log").count("The errors of the result") == 1
