"""The build backend, as pip drives it. Nothing here is compiled or downloaded."""

import json
import os
import subprocess
import tarfile
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support import BUILD_PREFIX, once

pytestmark = once

ROOT = Path(__file__).parents[2]
CLEAN = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PIP"))
}


@pytest.fixture
def environment(tmp_path):
    """Makes a virtual environment that has a record of torch, and gives its interpreter."""

    def make(torch, name="target"):
        venv.create(tmp_path / name, symlinks=True)
        if torch:
            (site,) = (tmp_path / name).glob("lib/python*/site-packages")
            info = site / f"torch-{torch}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(
                f"Metadata-Version: 2.1\nName: torch\nVersion: {torch}\n"
            )
        return tmp_path / name / "bin/python"

    return make


def hook(python, call, root=ROOT, **settings):
    code = f"import json, tenon_backend; print(json.dumps(tenon_backend.{call}))"
    options = {"cwd": root / "bazel/wheel", "env": {**CLEAN, **settings}, "text": True}
    return subprocess.run([python, "-B", "-c", code], capture_output=True, **options)


def requirement(python, folder, settings=None, **options):
    call = f"prepare_metadata_for_build_wheel({str(folder)!r}, {settings!r})"
    done = hook(python, call, **options)
    if done.returncode != 0:
        return done.stderr
    metadata = (folder / json.loads(done.stdout) / "METADATA").read_text()
    return metadata.partition("Requires-Dist: ")[2].splitlines()[0]


def test_pip_builds_for_the_torch_that_its_isolation_hides(environment):
    # Even looking for the module pip would break a later import of setuptools here.
    command = [
        environment("2.12.1+cpu"),
        distribution("pip").locate_file("pip/__pip-runner__.py"),
    ]
    command += ["install", "--no-index", "--no-deps", "--dry-run", "--quiet", "--report=-", ROOT]
    done = subprocess.run(command, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (package,) = json.loads(done.stdout)["install"]
    assert package["metadata"]["requires_dist"] == ["torch==2.12.*", "numpy"]


def test_it_sees_past_an_isolating_virtual_environment(environment, tmp_path):
    isolated = tmp_path / "pip-build-env-1"
    subprocess.run([environment("2.14.0"), "-m", "venv", "--without-pip", isolated], check=True)
    assert requirement(isolated / "bin/python", tmp_path) == "torch==2.14.*"


def test_it_brings_torch_in_only_if_there_is_none(environment, tmp_path):
    call, bare, full = (
        "get_requires_for_build_wheel()",
        environment(None),
        environment("2.15.0", "b"),
    )
    assert json.loads(hook(full, call).stdout) == []
    (wanted,) = json.loads(hook(bare, call).stdout)
    assert wanted.startswith("torch>=2.11,<")
    assert "has no torch to build against" in requirement(bare, tmp_path)
    # Where pip puts what a build asks for.
    (overlay,) = environment("2.16.0", "pip-build-env-1").parents[1].glob("lib/*/site-packages")
    assert requirement(bare, tmp_path, PYTHONPATH=str(overlay)) == "torch==2.16.*"
    assert requirement(full, tmp_path, PYTHONPATH=str(overlay)) == "torch==2.15.*"


def test_a_setting_names_another_interpreter(environment, tmp_path):
    ours, other, bare = environment("2.11.0"), environment("2.13.0", "b"), environment(None, "c")
    assert requirement(ours, tmp_path, {"python": str(other)}) == "torch==2.13.*"
    assert f"{bare} has no torch" in requirement(ours, tmp_path, {"python": str(bare)})
    assert "cannot run /absent: No such" in requirement(ours, tmp_path, {"python": "/absent"})


def test_an_old_torch_is_refused_and_not_replaced(environment, tmp_path):
    old = environment("2.9.1")
    assert json.loads(hook(old, "get_requires_for_build_wheel()").stdout) == []
    assert requirement(old, tmp_path).startswith(
        f"torch-tenon needs torch 2.11 or newer, but {old}"
    )


def test_a_prefix_that_lacks_a_library_is_named(environment, tmp_path):
    call = f"build_wheel({str(tmp_path / 'dist')!r})"
    done = hook(environment("2.13.0"), call, TENON_BUILD_PREFIX=str(tmp_path))
    assert f"{tmp_path} has no lib/libdnnl.so.3" in done.stderr
    assert done.stderr.endswith("the build against torch 2.13.0 failed.\n")
    assert not (tmp_path / "dist").exists()


@pytest.mark.parametrize(("version", "used"), [("7.4.1", True), ("4.2.3", False)])
def test_it_uses_the_bazel_on_the_path_if_that_suits(environment, tmp_path, version, used):
    bazel = tmp_path / "bazel"
    bazel.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo bazel {version} || ! echo ran >&2\n')
    bazel.chmod(0o755)
    call = f"build_wheel({str(tmp_path)!r}, {{'bazel-flags': '--no_such_flag'}})"
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **BUILD_PREFIX}
    printed = hook(environment("2.13.0"), call, **settings).stderr
    assert ("\nran\n" in printed) == used
    assert ("needs Bazel 7" in printed and "--no_such_flag" in printed) != used


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="git lists the archive's files")
def test_the_source_archive_holds_the_build(environment, tmp_path):
    python = environment("2.13.0")
    name = json.loads(hook(python, f"build_sdist({str(tmp_path)!r})").stdout)
    with tarfile.open(tmp_path / name) as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / name.removesuffix(".tar.gz")
    for file in ("PKG-INFO", ".bazelrc", "WORKSPACE", "bazel/no_python/python/BUILD.bazel"):
        assert (root / file).is_file()
    assert requirement(python, tmp_path, root=root) == "torch==2.13.*"
