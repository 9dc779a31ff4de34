"""The bundle for a machine with a GPU, as far as one without can take it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.builds import EMULATED, needs_toolkit
from tests.cuda.test_messages import no_gpu_message
from tests.support import child_environment, once

pytestmark = [once, needs_toolkit]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "tenon-gpu.tar.gz"
    subprocess.run([ROOT / "dev", "gpu-bundle", path], check=True)
    subprocess.run(["tar", "-xzf", path], cwd=path.parent, check=True)
    return path


def check(archive, *arguments, **settings):
    return subprocess.run(
        [sys.executable, "-m", "tools.gpu_check.on_gpu", *arguments],
        cwd=archive.parent / "tenon-gpu",
        env=child_environment(
            PYTHONPATH="", CXXFLAGS=os.environ.get("CXXFLAGS", "-O1"), **settings
        ),
        capture_output=True,
        text=True,
    )


def test_it_is_small_and_asks_for_a_toolkit(archive, tmp_path):
    assert archive.stat().st_size < 50e6
    done = check(archive, CUDA_HOME=str(tmp_path))
    assert done.returncode == 2
    assert re.search("no CUDA toolkit.*set CUDA_HOME", done.stdout)


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_it_builds_the_driver_and_asks_for_a_gpu(archive):
    done = check(archive, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert re.search(no_gpu_message(), done.stdout), done.stdout


@pytest.mark.sweep
@pytest.mark.timeout(3600)
def test_every_check_passes_in_a_rehearsal(archive):
    done = check(archive, "--rehearse", EMULATED, EMULATED_GPUS="1")
    assert done.returncode == 0, done.stdout + done.stderr
    passed = re.findall(r"^passed  (\w+)", done.stdout, re.MULTILINE)
    assert passed == ["conformance", "tests", "staging", "speed"]
