"""The SDK's files as a vendor uses them, following docs/writing-a-driver.md."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.sdk.vendor import ROOT, SDK, conformance, run, tenon, verdicts
from tests.support import once

pytestmark = once

GUIDE = (ROOT / "docs/writing-a-driver.md").read_text()


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def blocks(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.S | re.M)
    assert found
    return found


@pytest.mark.parametrize(
    ("language", "files"),
    [
        ("c", ["sdk/template/mychip.c", "sdk/examples/kernels.c"]),
        ("cpp", ["drivers/sim/collectives/collectives.cc", "drivers/sim/driver.cc"]),
        ("python", ["sdk/examples/train.py", "sdk/template/python/torch_mychip/__init__.py"]),
        ("toml", ["sdk/template/pyproject.toml"]),
    ],
)
def test_the_guide_quotes_files_that_are_built_or_run(language, files):
    text = "".join((ROOT / name).read_text() for name in files)
    for block in blocks(language):
        assert block in text


def test_sdk_prints_its_folders():
    assert tenon("sdk", "--root").stdout == f"{SDK}\n"
    include, own = Path(tenon("sdk", "--include").stdout.strip()), ROOT / "sdk/include"
    for header in own.rglob("*.h"):
        assert (include / header.relative_to(own)).read_text() == header.read_text()


def test_sdk_new_writes_one_short_c_file_under_the_given_name(tmp_path):
    said = tenon("sdk", "new", "acme_2", cwd=tmp_path).stdout
    (source,) = tmp_path.rglob("*.c")
    assert source == tmp_path / "acme_2/acme_2.c"
    assert len(source.read_text().splitlines()) <= 300
    assert 'acme_2 = "tenon_driver_acme_2"' in (source.parent / "pyproject.toml").read_text()
    # torch takes no digit in a device's name.
    assert "The device cannot be called 'acme_2'" in said
    package = (source.parent / "python/torch_acme_2/__init__.py").read_text()
    assert 'device="tenon", driver="acme_2"' in package
    for path in tmp_path.rglob("*"):
        assert path.stat().st_mode & 0o200
        assert not path.is_symlink()
        assert path.is_dir() or "mychip" not in path.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "my-chip"], "'my-chip' cannot name a driver"),
        (["new", "../up"], "cannot name a driver"),
        (["new", "host"], "already uses the name 'host'"),
        (["new", "opencl"], "already uses the name 'opencl'"),
        (["new", "--compiler", "compiler"], "another file named compiler.c"),
        (["new", "taken"], "./taken already exists"),
        ([], "give --include, --root or `new NAME`"),
    ],
)
def test_sdk_refuses_and_writes_nothing(tmp_path, arguments, message):
    (tmp_path / "taken").mkdir()
    done = tenon("sdk", *arguments, cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert message in done.stderr.splitlines()[-1]
    assert [path.name for path in tmp_path.rglob("*")] == ["taken"]


@needs("cmake")
def test_the_guide_leads_to_a_driver_with_kernels(tmp_path):
    tenon("sdk", "new", "mychip", cwd=tmp_path)
    project = tmp_path / "mychip"
    shutil.copyfile(SDK / "examples/kernels.c", project / "kernels.c")
    (changes,) = blocks("diff")
    for old, new in re.findall(r"^-(.*\n)((?:\+.*\n)+)", changes, re.M):
        (path,) = [p for p in project.iterdir() if p.is_file() and old in p.read_text()]
        path.write_text(path.read_text().replace(old, re.sub(r"(?m)^\+", "", new)))
    run("cmake", "-B", "build", "-DCMAKE_C_FLAGS=-Werror", cwd=project)
    run("cmake", "--build", "build", cwd=project)
    driver = project / "build/libtenon_mychip.so"
    assert re.findall(r" [A-Z] (\w+)", run("nm", "-D", "--defined-only", driver).stdout) == [
        "tenon_driver"
    ]

    done = conformance("--only=driver.named_kernels", "--only=kernel.matmul.small", driver)
    assert set(verdicts(done.stdout).values()) == {"passed"}
    script = tmp_path / "train.py"
    script.write_text(
        (SDK / "examples/train.py").read_text()
        + "y = torch.ones(2).to('tenon')\n"
        + "torch.ops.mychip.axpy_(y, y, 2.0)\n"
        + "assert y.tolist() == [3, 3]\n"
    )
    report = tenon("ops", script, TENON_DRIVER=str(driver)).stdout
    for op in ("aten::addmm.out", "aten::mm.out", "aten::leaky_relu", "mychip::axpy_"):
        assert re.search(rf"{op} +driver ", report), report


@needs("cmake")
@pytest.mark.parametrize(
    ("version", "found"), [("1.0", True), ("1.1 EXACT", True), ("1.2", False), ("2", False)]
)
def test_cmake_finds_the_sdk_by_abi_version(tmp_path, version, found):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.15)\nproject(p NONE)\n"
        f'find_package(Tenon {version} CONFIG)\nmessage("tool: ${{Tenon_CONFORMANCE}}")'
    )
    done = run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={SDK}", cwd=tmp_path)
    assert (f"tool: {SDK}/bin/tenon-conformance" in done.stderr) == found


@needs("pkg-config")
def test_pkg_config_gives_the_flags_that_compile_a_driver():
    flags = run("pkg-config", "--cflags", "tenon = 1.1", PKG_CONFIG_PATH=f"{SDK}/share/pkgconfig")
    run("cc", *flags.stdout.split(), "-fsyntax-only", SDK / "template/mychip.c")


@pytest.mark.sweep
def test_bazel_builds_a_driver_from_the_sdk(tmp_path):
    sdk = shutil.copytree(SDK, tmp_path / "sdk")
    (sdk / "template/BUILD.bazel").write_text(
        'cc_binary(name = "my.so", srcs = ["mychip.c"], linkshared = True, deps = ["//:driver"])'
    )
    override = f"--override_repository=tenon_sdk={sdk}"
    cache = {name: value for name, value in os.environ.items() if name == "TENON_CACHE_DIR"}
    run(ROOT / "dev", "bazel", "build", override, "@tenon_sdk//template:my.so", **cache)
    conformance("--only=copy.*", ROOT / "bazel-bin/external/tenon_sdk/template/my.so")
