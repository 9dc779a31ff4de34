"""From `sdk new acme` to a wheel that gives users a device called "acme"."""

import json
import os
import re
import sys
import textwrap

import pytest

from tests.docs import run_command
from tests.frameworks.packages import settings_for
from tests.sdk.vendor import HERE, run, tenon
from tests.support import once, run_python

pytestmark = once

_OPERATORS = """
import os, torch
IMPORTED_FOR = torch.accelerator.current_accelerator().type
assert "BREAK_OPERATORS" not in os.environ, "no firmware"
if IMPORTED_FOR == "acme":
    import torch_acme
"""
_OWN_API = """
import torch
synchronize = torch.acme.synchronize
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The settings of a user who has installed the wheel. None is Tenon's."""
    folder = tmp_path_factory.mktemp("vendor")
    tenon("sdk", "new", "acme", cwd=folder)
    with (folder / "acme/python/tenon_driver_acme/operators.py").open("a") as file:
        file.write(_OPERATORS)
    with (folder / "acme/python/torch_acme/__init__.py").open("a") as file:
        file.write(_OWN_API)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-index", "--no-deps")
    tools = settings_for("vendor")
    run(*pip, "wheel", *offline, "--no-build-isolation", "./acme", cwd=folder, **tools)
    (wheel,) = folder.glob("torch_acme-0.1.0-py3-none-linux*.whl")
    run(*pip, "install", *offline, "--target", folder / "site", wheel)
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(folder / "site")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


def train(folder, arguments, **settings):
    line = f"torchrun --standalone --nproc-per-node 2 {HERE / 'shipped_job.py'} {arguments}"
    return run_command(line, folder, **settings)


def test_it_trains_with_no_setting_and_resumes_under_tenons_name(installed, tmp_path):
    done = train(tmp_path, "torch_acme acme first", **installed)
    assert done.stdout.count("step 4 on acme") == 2
    assert "TENON_DRIVER" not in done.stderr
    done = train(tmp_path, "torch_tenon tenon second first", TENON_DRIVER="acme", **installed)
    assert done.stdout.count("step 8 on acme") == 2


@pytest.mark.sweep
def test_a_run_under_tenons_name_resumes_under_the_vendors(installed, tmp_path):
    train(tmp_path, "torch_tenon tenon first", TENON_DRIVER="acme", **installed)
    assert "step 8 on acme" in train(tmp_path, "torch_acme acme second first", **installed).stdout


def test_tenon_alone_warns_once_and_the_vendors_package_then_comes_too_late(installed):
    code = "import torch_tenon, torch; torch.ones(1, device='tenon'); import torch_acme"
    errors = run_python(code, check=False, **installed).stderr
    assert errors.count("RuntimeWarning") == 1
    assert "too: acme. To use one, set TENON_DRIVER=acme, or import torch_acme first." in errors
    assert "already registered the device 'tenon', on the driver 'host'" in errors


@pytest.mark.sweep
@pytest.mark.parametrize("driver", ["host", "acme"])
def test_a_choice_of_driver_ends_the_warning_and_keeps_the_name(installed, driver):
    code = """
        import sys, torch
        assert torch.empty(1, device="tenon").is_tenon and not hasattr(torch, "acme")
        print(getattr(sys.modules.get("tenon_driver_acme.operators"), "IMPORTED_FOR", None))
    """
    done = run_python(code, TENON_DRIVER=driver, **installed)
    assert (done.stdout, done.stderr) == ({"host": "None\n", "acme": "tenon\n"}[driver], "")


@pytest.mark.sweep
def test_the_import_brings_the_operators_and_leaves_no_setting_for_children(installed):
    code = """
        import os, sys, torch_acme
        assert sys.modules["tenon_driver_acme.operators"].IMPORTED_FOR == "acme"
        assert not [name for name in os.environ if name.startswith(("TENON_", "_TENON_"))]
    """
    assert run_python(code, **installed).stderr == ""


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("first", "settings", "status", "message"),
    [
        ("os", {"TENON_DRIVER": "sim"}, 0, "not run on the installed acme driver, because TENON_"),
        ("os", {"BREAK_OPERATORS": "1"}, 0, "tenon_driver_acme.operators failed: .*no firmware"),
        ("torch", {"TENON_DRIVER": "acme"}, 1, "also before torch if TENON_DRIVER is set"),
        ("torch_tenon", {"TENON_DEVICE_NAME": "acme"}, 1, "device 'acme', on the driver 'host'"),
    ],
)
def test_it_never_quietly_gives_something_else(installed, first, settings, status, message):
    done = run_python(f"import {first}, torch_acme", check=False, **installed, **settings)
    assert done.returncode == status
    assert re.search(message, done.stderr), done.stderr


@pytest.mark.sweep
def test_the_package_has_tenons_commands(installed, tmp_path):
    report = json.loads(run_command("python -m torch_acme doctor --json", None, **installed).stdout)
    assert (report["chosen_driver"], report["faults"]) == ("acme", [])
    (tmp_path / "own.py").write_text("import torch, torch_acme; torch.ones(2).acme().sin()")
    done = run_command("python -mtorch_acme ops own.py", tmp_path, **installed)
    assert "aten::sin" in done.stdout
    assert "RuntimeWarning" not in done.stderr
    done = run_command("python -m torch_acme sdk --root", None, TENON_DRIVER="host", **installed)
    assert "does not run on the installed acme driver" in done.stderr
    (tmp_path / "gpu.py").write_text("import torch; print(torch.ones(2).cuda().is_acme)")
    done = run_command("python -u -m torch_acme run gpu.py", tmp_path, **installed)
    assert done.stdout == "True\n"
    advice = run_command("python -m torch_tenon doctor", None, **installed).stdout
    assert "note: TENON_DRIVER is not set" in advice


@pytest.mark.sweep
def test_a_package_with_its_own_main_gets_the_device(tmp_path):
    (tmp_path / "torch_own").mkdir()
    (tmp_path / "torch_own/__init__.py").write_text(
        "from torch_tenon_vendor import register\nregister(__name__, device='own', driver='sim')"
    )
    (tmp_path / "torch_own/__main__.py").write_text("import torch; print(torch.own.is_available())")
    assert run_command("python -m torch_own", tmp_path).stdout == "True\n"


@pytest.mark.sweep
def test_a_cuda_scripts_child_gets_the_vendors_device(installed, tmp_path):
    script = """
        import torch, torch_acme, torch_tenon.patches
        torch_tenon.patches.apply("cuda_scripts")
        def child(rank):
            print(torch.empty(1).cuda().is_acme, torch.acme.get_device_name())
        if __name__ == "__main__":
            torch.multiprocessing.spawn(child)
    """
    (tmp_path / "a.py").write_text(textwrap.dedent(script))
    assert run_command("python a.py", tmp_path, **installed).stdout.startswith("True acme")


@pytest.mark.sweep
def test_advice_on_the_order_of_imports_names_the_vendors_package(installed):
    settings = settings_for("deepspeed")
    settings["PYTHONPATH"] += os.pathsep + installed["PYTHONPATH"]
    code = "import deepspeed, torch, torch_acme; deepspeed.ops.adam.FusedAdam([torch.ones(1)])"
    assert "Import torch_acme first. " in run_python(code, check=False, **settings).stderr


@pytest.mark.sweep
def test_a_whole_ddp_model_loads_under_the_other_name(installed, tmp_path):
    start = f"""
        import torch.distributed as dist
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        path = "{tmp_path}/model.pt"
    """
    save = """
        model = torch.nn.Linear(2, 1, bias=False).acme()
        torch.save(torch.nn.parallel.DistributedDataParallel(model, device_ids=[0]), path)
    """
    load = """
        model = torch.load(path, weights_only=False)
        model(torch.tensor([2.0, 3.0])).backward()
        assert model.module.weight.grad.tolist() == [[2, 3]]
    """
    for package, steps in [("torch_acme", save), ("torch_tenon", load)]:
        run_python(f"import torch, {package}" + textwrap.dedent(start + steps), **installed)
