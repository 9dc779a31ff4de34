"""A truncated driver, and bytes that are not UTF-8, leave the import whole and are named."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch_tenon
from tests.support import child_environment, once, run_python

pytestmark = once

SIM = Path(torch_tenon.__file__).parent / "drivers/libtenon_sim.so"
SPACE = os.fsdecode(b"\xa0")  # Latin-1's.

# The children are forked once torch is in, which saves importing it for each case.
FIRST_USE = """
    import json, os, torch

    for settings in json.loads(os.environ["CASES"]):
        if os.fork() != 0:
            assert os.wait()[1] == 0
            continue
        os.environ.update(settings)
        import torch_tenon

        try:
            outcome = torch.ones(2, device="tenon").tolist()
        except RuntimeError as error:
            outcome = str(error)
        print(json.dumps([torch.tenon.is_available(), outcome]), flush=True)
        os._exit(0)
"""


def first_uses(cases):
    done = run_python(FIRST_USE, CASES=json.dumps(cases))
    return [json.loads(line) for line in done.stdout.splitlines()]


def command(*arguments, **settings):
    return subprocess.run(
        [sys.executable, "-m", "torch_tenon", *arguments],
        env=child_environment(PYTHONIOENCODING="utf-8:strict", **settings),
        capture_output=True,
        text=True,
        timeout=280,
    )


def cut(folder, length):
    path = folder / f"{length}.so"
    path.write_bytes(SIM.read_bytes()[:length])
    return str(path)


def test_a_driver_that_is_truncated_at_any_length(tmp_path):
    size = SIM.stat().st_size
    lengths = [0, 3, 63, 64, 300, 4096, size // 2, size - 1]
    got = first_uses([{"TENON_DRIVER": cut(tmp_path, length)} for length in lengths])
    for length, (available, message) in zip(lengths, got, strict=True):
        assert not available
        assert (
            f"{length}.so cannot be used: the file is truncated: it has {length} bytes" in message
        )


def test_conformance_names_a_truncated_driver_that_has_no_table_of_sections(tmp_path):
    start = bytearray(SIM.read_bytes()[:20_000])
    start[0x28:0x30], start[0x3C:0x40] = bytes(8), bytes(4)  # e_shoff; e_shnum and e_shstrndx
    (tmp_path / "cut.so").write_bytes(start)
    done = command("conformance", tmp_path / "cut.so")
    assert done.returncode == 1
    assert "cut.so: the file is truncated: it has 20000 bytes" in done.stdout


def test_a_setting_that_is_not_utf8_is_shown_escaped(tmp_path):
    (tmp_path / f"notes{SPACE}.so").write_text("not a library\n" * 10)
    sim = {"TENON_DRIVER": "sim"}
    expected = [
        ({"TENON_STAGING": f"quiet{SPACE}"}, r"TENON_STAGING .* 'quiet\\xa0'"),
        ({"TENON_DEVICE_COUNT": f"2é{SPACE}"}, r'TENON_DEVICE_COUNT .* "2é\\xa0"'),
        ({**sim, "TENON_SIM_LEVEL": f"3{SPACE}"}, r'TENON_SIM_LEVEL .* "3\\xa0"'),
        ({**sim, "TENON_SIM_FAULT": SPACE}, r'TENON_SIM_FAULT .* "\\xa0"'),
        ({"TENON_DRIVER": f"sim{SPACE}"}, r"TENON_DRIVER='sim\\udca0' names no driver"),
        ({"TENON_DRIVER": f"{tmp_path}/{SPACE}.so"}, r"there is no file .*/\\xa0\.so"),
        ({"TENON_DRIVER": f"{tmp_path}/notes{SPACE}.so"}, r"notes\\xa0\.so: invalid ELF header"),
        ({"PYTORCH_ALLOC_CONF": SPACE}, r"PYTORCH_ALLOC_CONF='\\xa0' is malformed"),
    ]
    got = first_uses([settings for settings, _ in expected])
    for (_, pattern), (available, message) in zip(expected, got, strict=True):
        assert not available
        assert re.match(f"The tenon device is not available: .*{pattern}", message)


def test_bytes_that_do_no_harm_leave_the_device_working(tmp_path):
    path = str(shutil.copyfile(SIM, tmp_path / f"sim{SPACE}.so"))
    cases = [
        {"TENON_DRIVER": path},
        {"TENON_DISABLE_PATCHES": SPACE},
        {"PYTORCH_ALLOC_CONF": f"{SPACE}:1"},
    ]
    assert first_uses(cases) == [[True, [1, 1]]] * 3


def test_a_drivers_names_and_messages_need_not_be_utf8(build_library):
    source = r"""
        #include <dlfcn.h>
        #include <string.h>

        static const TenonCore* core;
        static const TenonDriver* sim;

        static TenonStatus Start(const TenonCore* given, TenonContext** context, int32_t* count) {
          core = given;
          return sim->runtime->start(given, context, count);
        }

        static TenonStatus Info(TenonContext* context, int32_t device, TenonDeviceInfo* info) {
          const TenonStatus status = sim->runtime->device_info(context, device, info);
          strcpy(info->name, "Chip\xae one\xc3");
          return status;
        }

        static TenonStatus Allocate(TenonContext* c, int32_t d, uint64_t n, TenonMemory** m,
                                    void** a) {
          core->log(TENON_LOG_WARNING, "it is 90\xb0 hot");
          return core->fail(TENON_FAILED, "it\xa0 melted at 99\xc2\xb0");
        }

        const TenonDriver* tenon_driver(void) {
          static TenonDriver driver;
          static TenonRuntime runtime;
          sim = ((const TenonDriver* (*)(void))dlsym(dlopen(SIM, RTLD_NOW), "tenon_driver"))();
          driver = *sim;
          driver.size = sizeof(driver), driver.abi_minor = TENON_ABI_MINOR;
          runtime = *sim->runtime;
          runtime.start = Start;
          runtime.device_info = Info;
          runtime.allocate = Allocate;
          driver.runtime = &runtime;
          driver.name = "chip\xae";
          driver.version = "1\xff";
          return &driver;
        }
    """
    code = """
        import pytest, torch, torch_tenon

        assert torch.tenon.get_device_name() == "Chip one"
        assert torch_tenon._C.device.driver_info()["version"] == "1"
        with pytest.raises(RuntimeError, match="the chip driver reports: it melted at 99\\xb0"):
            torch.empty(1, device="tenon")
    """
    driver = build_library("chip", source, f'-DSIM="{SIM}"', "-ldl")
    assert "it is 90 hot" in run_python(code, TENON_DRIVER=str(driver)).stderr


def test_the_doctor_reports_a_truncated_driver_at_a_path_that_is_not_utf8(tmp_path):
    folder = tmp_path / SPACE
    folder.mkdir()
    done = command("doctor", TENON_DRIVER=cut(folder, 20_000))
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(r"Faults\n.*\\xa0/20000.so cannot be used: the file is truncated", done.stdout)
