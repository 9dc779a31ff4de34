"""TENON_VISIBLE_DEVICES. Sim refuses a call that names one device and has another's stream."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.autograd import DeviceType

from tests import ranks
from tests.portable.opencl import needs_pocl
from tests.support import DRIVERS, assert_matches, child_environment, once, ramp, run_python

pytestmark = once

VARIABLE = "TENON_VISIBLE_DEVICES"


def on_one_rank(body, *args, driver="sim3", **settings):
    with ranks.Ranks(1, driver, backend=None, TENON_STAGING="quiet", **settings) as process:
        return process.run(body, *args)[0]


def driver_numbers():
    """Sim ends the name of each device with its number."""
    count = torch.tenon.device_count()
    return [int(torch.tenon.get_device_name(index).split()[-1]) for index in range(count)]


def uses_every_part_of_the_abi(rank, world):
    assert torch.tenon.device_count() == torch.accelerator.device_count() == 2
    assert len(torch.tenon.default_generators) == 2
    on_sim = os.environ["TENON_DRIVER"] == "sim"
    assert not on_sim or driver_numbers() == [3, 1]
    x = ramp(4, 4) / 16
    for index in range(2):
        torch.tenon.set_device(index)
        free = [torch.tenon.mem_get_info(each)[0] for each in range(2)]
        with torch.profiler.profile() as profile, torch.tenon.stream(torch.tenon.Stream()):
            start, end = (torch.tenon.Event(enable_timing=True) for _ in range(2))
            start.record()
            y = x.pin_memory().to("tenon", non_blocking=True).requires_grad_()
            (y @ y).softmax(1)[:, 0].sum().backward()
            end.record()
            torch.tenon.synchronize()
        if on_sim:
            assert torch.tenon.mem_get_info(index)[0] < free[index]
            assert torch.tenon.mem_get_info(1 - index)[0] == free[1 - index]
        assert start.elapsed_time(end) >= 0
        on_device = [
            each for each in profile.events() if each.device_type == DeviceType.PrivateUse1
        ]
        assert {each.device_index for each in on_device} == {index}
        want = x.clone().requires_grad_()
        (want @ want).softmax(1)[:, 0].sum().backward()
        assert y.grad.device.index == index
        assert_matches(y.grad, want.grad)
        assert_matches(y.to(f"tenon:{1 - index}"), x)
        assert_matches(torch.cat([y[:0], y]), x)
        attend = torch.nn.functional.scaled_dot_product_attention
        assert_matches(attend(*[y[None, None]] * 3), attend(*[x[None, None]] * 3))
        del y
        torch.tenon.empty_cache()
    for refused in (lambda: torch.ones(1, device="tenon:2"), lambda: torch.tenon.set_device(2)):
        with pytest.raises(RuntimeError, match=f"tenon:0 to tenon:1 with {VARIABLE}='3, 1'"):
            refused()


@pytest.mark.parametrize(
    "driver", ["host", "sim1", "sim3", "sim3-1.1", pytest.param("opencl", marks=needs_pocl)]
)
def test_the_chosen_devices_work(driver):
    on_one_rank(uses_every_part_of_the_abi, driver=driver, **{VARIABLE: "3, 1"})


def compiles(rank, world):
    x = ramp(8)
    assert_matches(torch.compile(lambda x: (x * 2).sin() + 1)(x.to("tenon")), (x * 2).sin() + 1)


@needs_pocl
@pytest.mark.sweep
def test_compiled_kernels_run_on_the_chosen_device():
    on_one_rank(compiles, driver="opencl", **{VARIABLE: "2"})


def joins_with_a_device_of_its_own(rank, world, store):
    os.environ[VARIABLE] = str(world - 1 - rank)
    os.environ["LOCAL_RANK"] = str(rank)
    dist.init_process_group("tenon", f"file://{store}", world_size=world, rank=rank)
    x = torch.full((3,), rank + 1.0, device="tenon")
    dist.all_reduce(x)
    (dist.recv if rank else dist.send)(x := x + rank, 1 - rank)
    return torch.tenon.device_count(), x.device.index, x.tolist()


@pytest.mark.parametrize("driver", ["host", "sim3"])
def test_ranks_that_each_see_one_device_form_a_group(driver, tmp_path):
    with ranks.Ranks(2, driver, backend=None) as pair:
        assert pair.run(joins_with_a_device_of_its_own, tmp_path / "store") == [(1, 0, [3] * 3)] * 2


def first_use(rank, world):
    assert not torch.tenon.is_available()
    assert torch.tenon.device_count() == 0
    torch.ones(1, requires_grad=True).sum().backward()
    with pytest.raises(RuntimeError) as error:
        torch.ones(1, device="tenon")
    return str(error.value)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("", "hides every device"),
        ("-1", "hides every device"),
        ("0,gpu1", "has the entry 'gpu1', which is not a device's number"),
        ("0,-1", "has the entry '-1'"),
        ("0,", "has the entry ''"),
        ("99999999999999999999", "has the entry '99999999999999999999'"),
        ("1,0,1", "names device 1 twice"),
        ("0,4", "names device 4, but the driver's devices are 0 to 3"),
    ],
)
def test_a_value_that_leaves_no_device_is_explained(value, cause):
    message = on_one_rank(first_use, TENON_DEVICE_COUNT="4", **{VARIABLE: value})
    assert f"{VARIABLE}='{value}' {cause}" in message


def hides_all_after_the_import(rank, world):
    os.environ[VARIABLE] = ""
    return first_use(rank, world)


@pytest.mark.parametrize("driver", ["host", pytest.param("opencl", marks=needs_pocl)])
def test_a_script_may_hide_the_devices_after_its_imports(driver):
    assert "hides every device" in on_one_rank(hides_all_after_the_import, driver=driver)


def chooses_after_the_import(rank, world):
    torch.manual_seed(7)
    assert torch.tenon.is_available()
    assert torch.accelerator.device_count() == 1
    os.environ[VARIABLE] = "2,0"
    with warnings.catch_warnings(action="error"):
        assert driver_numbers() == [2, 0]
    assert [each.initial_seed() for each in torch.tenon.default_generators] == [7, 7]
    os.environ[VARIABLE] = "1"
    with pytest.warns(RuntimeWarning, match=f"{VARIABLE} was set to '1' too late.* it was '2,0'"):
        assert driver_numbers() == [2, 0]


def test_the_choice_is_open_until_the_first_use():
    on_one_rank(chooses_after_the_import, TENON_DEVICE_COUNT="3", **{VARIABLE: "1"})


def test_a_late_change_is_reported_even_if_nothing_asks():
    code = f"""
        import os, torch
        os.environ["{VARIABLE}"] = "1"
        torch.ones(1, device="tenon")
        del os.environ["{VARIABLE}"]
    """
    stderr = run_python(code, **DRIVERS["sim3"]).stderr
    assert f"{VARIABLE} was unset too late for this process" in stderr
    assert "while it was '1'" in stderr


@pytest.mark.sweep
def test_the_doctor_tests_the_visible_device_and_names_the_choice():
    command = [sys.executable, "-m", "torch_tenon", "doctor"]
    settings = child_environment(**DRIVERS["sim3"], **{VARIABLE: "1"})
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout
    assert f"visible with {VARIABLE}='1'" in done.stdout
    assert "tenon:1" not in done.stdout
