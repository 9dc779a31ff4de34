"""A vendor's package offers its driver through an entry point."""

import shutil
import sys

import pytest

from tests.support import once, run_python
from torch_tenon._drivers import NoSuchDriverError, driver_names, find_driver


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(entry, files, project="chip-driver"):
        info = f"{project.replace('-', '_')}-1.dist-info"
        files = {
            f"{info}/METADATA": f"Name: {project}\nVersion: 1\n",
            f"{info}/entry_points.txt": f"[torch_tenon.drivers]\n{entry}\n",
            **files,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("vendor", None)


@pytest.mark.parametrize("more", [{}, {"vendor/__init__.py": "raise SystemExit"}])
def test_a_package_holds_the_library_and_is_not_imported(install, tmp_path, more):
    install("chip = vendor", {"vendor/libtenon_chip.so": "", **more})
    assert find_driver("chip") == tmp_path / "vendor/libtenon_chip.so"
    assert driver_names()[-1] == "chip"


@pytest.mark.parametrize("attribute", ["PATH", "choose"])
def test_an_attribute_is_the_path_or_returns_it(install, tmp_path, attribute):
    module = "PATH = __file__.replace('vendor.py', 'v2.so')\nchoose = lambda: PATH"
    install(f"chip = vendor:{attribute}", {"vendor.py": module, "v2.so": ""})
    assert find_driver("chip") == tmp_path / "v2.so"


@pytest.mark.parametrize(
    ("value", "files", "cause"),
    [
        ("vendor", {}, "there is no package vendor"),
        ("vendor", {"vendor/other.so": ""}, "there is no file .*vendor/libtenon_chip.so"),
        ("vendor:PATH", {"vendor.py": "raise OSError('no firmware')"}, "no firmware"),
        ("vendor:PATH", {"vendor.py": "PATH = None"}, "NoneType"),
    ],
)
def test_a_broken_package_is_named(install, value, files, cause):
    install(f"chip = {value}", files)
    with pytest.raises(NoSuchDriverError, match=f"'chip' names the driver of chip-driver.*{cause}"):
        find_driver("chip")


def test_two_packages_of_one_name_are_refused(install):
    for project in ("first", "second"):
        install(f"chip = {project}", {f"{project}/libtenon_chip.so": ""}, project)
    with pytest.raises(NoSuchDriverError, match="offered by first and second"):
        find_driver("chip")


def test_a_package_cannot_replace_a_bundled_driver(install):
    bundled = find_driver("host")
    install("host = vendor", {"vendor/libtenon_host.so": ""})
    assert find_driver("host") == bundled
    assert driver_names().count("host") == 1


def test_a_misspelt_name_lists_the_installed_ones(install):
    install("chip = vendor", {})
    with pytest.raises(
        NoSuchDriverError, match=r"'chpi' names no driver.*host, opencl, sim, chip, or"
    ):
        find_driver("chpi")


@once
def test_its_name_alone_runs_torch_on_it(install, tmp_path):
    install("chip = vendor", {"vendor/libtenon_chip.so": ""})
    library = shutil.copyfile(find_driver("sim"), tmp_path / "vendor/libtenon_chip.so")
    code = f"""
        import sys
        sys.path.append({str(tmp_path)!r})
        import torch

        assert (torch.ones(2, device="tenon") + 1).tolist() == [2, 2]
        print(sys.modules["torch_tenon"]._C.device.driver_info()["path"])
    """
    assert run_python(code, TENON_DRIVER="chip").stdout.strip() == str(library)
