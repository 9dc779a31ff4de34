"""The OpenCL driver by itself, on PoCL: its settings, what it does without, and its waits."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.portable.opencl import OPENCL, needs_pocl
from tests.sdk.vendor import compile_driver, conformance, run, verdicts
from tests.support import once
from torch_tenon import _doctor

pytestmark = [once, needs_pocl]

CASES = Path(__file__).with_name("cases.py")
TWO_DEVICES = {"POCL_DEVICES": "cpu basic"}


def start(**settings):
    return conformance("--only=driver.starts", OPENCL, check=False, **settings).stdout


def without(folder, *libraries):
    """Settings under which the libraries cannot be loaded, even where the system has them."""
    for library in libraries:
        (folder / library).write_text("")
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ['LD_LIBRARY_PATH']}"}


def test_the_runtime_conforms():
    # The checks that are left out fill the memory or a stream, and take ten seconds.
    checks = ["memory.a*", "memory.refuses*", "copy.*", "stream.runs*", "event.[um]*", "threads.*"]
    done = conformance(*(f"--only={check}" for check in checks), OPENCL)
    assert set(verdicts(done.stdout).values()) == {"passed"}


@pytest.mark.sweep
def test_the_whole_runtime_and_clblast_conform():
    checks = ["memory.*", "stream.*", "event.*", "kernel.matmul.[sbl]*"]
    done = conformance("--timeout=200", *(f"--only={check}" for check in checks), OPENCL)
    absent = {name for name, verdict in verdicts(done.stdout).items() if verdict != "passed"}
    assert absent <= {"memory.host_addressable", "memory.pinned", "memory.past_4_gib"}


def test_two_real_devices_share_events_and_copy_through_the_host():
    checks = ["--only=event.orders_devices", "--only=copy.between_devices"]
    found = verdicts(conformance(*checks, OPENCL, POCL_DEVICES="cpu cpu").stdout)
    assert (found["event.orders_devices"], found["copy.between_devices"]) == ("passed", "absent")


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, 2),
        ({"LOCAL_WORLD_SIZE": "3"}, 3),
        ({"TENON_DEVICE_COUNT": "1"}, 1),
        ({"TENON_OPENCL_DEVICES": "0"}, 1),
        ({"TENON_OPENCL_DEVICES": "0, 0,0", "TENON_DEVICE_COUNT": "5"}, 3),
        ({"TENON_OPENCL_DEVICES": "MINIMAL", **TWO_DEVICES}, 1),
        ({"TENON_OPENCL_DEVICES": "cpu-", "POCL_DEVICES": "cpu cpu cpu"}, 3),
        ({"TENON_OPENCL_PLATFORM": "portable", "TENON_OPENCL_DEVICES": ""}, 2),
        ({"TENON_OPENCL_PLATFORM": "0"}, 2),
    ],
)
def test_settings_choose_the_devices(settings, count):
    assert f", {count} device(s)" in start(**settings)


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({}, r"groups of 1, vectors of (4|8|16)$"),
        (
            {"TENON_OPENCL_GROUP_SIZE": "64", "TENON_OPENCL_FLOAT64": "0"},
            "groups of 64, vectors of 1, no float64$",
        ),
    ],
)
def test_settings_shape_the_target(settings, target):
    done = conformance("--only=compile.describes_targets", OPENCL, **settings)
    assert re.search(target, done.stdout, re.MULTILINE), done.stdout


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PLATFORM", "acme", r'must name one of 0 \(Portable .*\), but it has "acme"'),
        ("PLATFORM", "1", 'must name one of 0 .* but it has "1"'),
        ("DEVICES", "0,2", r'must name one of 0 \(.+\), 1 \(.+\), but it has "2"'),
        ("DEVICES", "0,,1", 'must name one of .* but it has ""'),
        ("GROUP_SIZE", "48", "must be a power of two, but it is 48"),
        ("GROUP_SIZE", "2048", "must be a whole number from 1 to 1024"),
        ("FLOAT64", "no", "must be a whole number from 0 to 1"),
        ("BLAS", "off", "must be a whole number from 0 to 1"),
    ],
)
def test_a_bad_setting_is_named(name, value, message):
    name = f"TENON_OPENCL_{name}"
    assert re.search(f"FAILED .*{name} {message}", start(**{name: value}, **TWO_DEVICES))


def test_what_is_missing_is_named_with_its_cure(tmp_path):
    no_loader = start(**without(tmp_path, "libOpenCL.so.1", "libclblast.so.1"))
    assert re.search("found no OpenCL loader.* Install ocl-icd", no_loader)
    no_platform = start(OCL_ICD_VENDORS=str(tmp_path))
    assert re.search("found no OpenCL platform.* pocl-opencl-icd", no_platform)
    no_device = start(POCL_DEVICES="none")
    assert 'found no device on the OpenCL platform "Portable Computing Language"' in no_device


def test_clblast_can_be_turned_off():
    done = conformance("--only=kernel.matmul.small", OPENCL, TENON_OPENCL_BLAS="0")
    assert verdicts(done.stdout)["kernel.matmul.small"] == "absent"


def test_doctor_notes_that_clblast_is_missing(tmp_path, monkeypatch):
    for name, value in without(tmp_path, "libclblast.so.1").items():
        monkeypatch.setenv(name, value)
    report = "\n".join(_doctor._driver_lines(_doctor._examine_driver("opencl")))
    assert re.match(r"(?s)usable: .*\nkernels: portable\n.*\nnote: found no CLBlast.*apt", report)


def test_through_torch(tmp_path):
    """In one process, since each would spend seconds on importing torch and building CLBlast."""
    path = os.environ["LD_LIBRARY_PATH"]
    real = Path(path.rpartition(":")[2], "libclblast.so.1")
    compile_driver(
        tmp_path / real.name, CASES.with_name("watched_clblast.c"), f'-DCLBLAST="{real}"'
    )
    settings = {"TENON_DRIVER": "opencl", "LD_LIBRARY_PATH": f"{tmp_path}:{path}"}
    done = run(sys.executable, "-u", "-Xfaulthandler", CASES, **settings)
    assert (done.stdout.split()[-1], done.stderr) == ("a_failure_is_reported", "")
