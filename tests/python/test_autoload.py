"""Installing Tenon changes nothing, until TENON_DRIVER or an import asks for it."""

import importlib.metadata

import pytest

from tests.support import once, run_python

pytestmark = once


def test_the_entry_point_is_declared():
    (entry,) = importlib.metadata.entry_points(group="torch.backends", name="torch_tenon")
    assert entry.dist.name == "torch-tenon"


@pytest.mark.parametrize("settings", [{}, {"TENON_DRIVER": ""}], ids=["unset", "empty"])
def test_unasked_it_stays_out(settings):
    code = """
        import sys, torch

        assert "_torch_tenon_autoload" in sys.modules, "torch did not run the entry point"
        assert not [name for name in sys.modules if name.startswith("torch_tenon")]
        assert "/torch_tenon/" not in open("/proc/self/maps").read()
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        assert getattr(torch.accelerator.current_accelerator(), "type", None) in (None, "cuda")
        assert not hasattr(torch, "tenon")
    """
    assert run_python(code, **settings).stderr == ""


@pytest.mark.parametrize(
    "imports",
    ["import torch", "import torch_tenon, torch", "import torch.distributed.fsdp, torch_tenon"],
)
def test_with_a_driver_set_any_order_of_imports_loads_it_once(imports):
    code = f"""
        {imports}
        import sys

        package = sys.modules["torch_tenon"]
        assert package._C.device.driver_info()["name"] == "sim"
        weight = torch.ones(2, device="tenon", requires_grad=True)
        (weight * 3).sum().backward()
        assert weight.grad.tolist() == [3, 3]
        states = {{patch.name: patch.state for patch in package.patches.status()}}
        assert states["dlpack"] == states["gather"] == "applied", states
        assert "skipped" not in states.values(), states
    """
    assert run_python(code, TENON_DRIVER="sim").stderr == ""


def test_a_misspelt_driver_leaves_torch_usable():
    code = """
        import torch

        assert torch.ones(2).sum() == 2
        torch.ones(2, device="tenon")
    """
    done = run_python(code, check=False, TENON_DRIVER="hots")
    assert "not available: TENON_DRIVER='hots' names no driver" in done.stderr.splitlines()[-1]
