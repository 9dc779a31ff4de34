"""The device under a name other than "tenon". tests/sdk/test_shipping.py has a vendor's wheel."""

import ast
import re
from pathlib import Path

import pytest

import torch_tenon
from tests.docs import blocks, run_command
from tests.frameworks.packages import settings_for
from tests.support import DRIVERS, once, run_python
from torch_tenon._name import flaw_of

pytestmark = once

# Part of the word "device", to catch careless replacements.
ICE = {"TENON_DEVICE_NAME": "ice"}


def test_only_one_module_quotes_the_name():
    package, found = Path(torch_tenon.__file__).parent, set()
    for path in set(package.rglob("*.py")) - set(package.glob("sdk/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            text = str(node.value) if isinstance(node, ast.Constant) else getattr(node, "attr", "")
            if re.fullmatch(r"(is_|torch\.)?tenon(:\d*|\.\w+)?", text):
                found.add(str(path.relative_to(package)))
    assert found == {
        "_name.py",
        # The namespace of Tenon's own operators.
        "_compile/flex/_operators.py",
        "patches/_torch/_attention.py",
        "_sdk.py",
        # Keys, in the group's store and in Lightning's random state.
        "distributed/_recovery.py",
        "patches/_lightning/_training.py",
    }


@pytest.mark.parametrize(
    "name", ["acme2", "Acme", "a_b", "", "if", "xpu", "gloo", "barracuda", "mpsoc"]
)
def test_a_name_that_torch_would_misread_has_a_flaw(name):
    assert flaw_of(name)
    assert not flaw_of("mychip")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "cause"), [("acme2", "only lower-case letters"), ("sparse", "already uses that name")]
)
def test_the_import_refuses_such_a_name(name, cause):
    errors = run_python("import torch_tenon", check=False, TENON_DEVICE_NAME=name).stderr
    assert re.search(f"ImportError: The device cannot be called '{name}': .*{cause}", errors)


@pytest.mark.sweep
@pytest.mark.parametrize("driver", ["host", "sim3", "opencl"])
def test_torchs_tools_work_under_it(driver):
    code = """
        import pytest, torch
        from torch.ice.amp import autocast
        from torch.nn.attention.flex_attention import flex_attention

        x = torch.randn(1, 1, 16, 16).ice().requires_grad_()
        assert x.is_ice and x.device == torch.device("ice:0") and not hasattr(torch, "tenon")
        with autocast(dtype=torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16
        with pytest.raises((RuntimeError, ValueError), match="There is no device ice:99"):
            torch.ones(1, device="ice:99")

        def f(x):
            return flex_attention(x, x.sin(), x).square().sum()

        exact = x.detach().cpu().double().requires_grad_()
        ((exact @ exact.sin().mT / 4).softmax(-1) @ exact).square().sum().backward()
        with torch.profiler.profile() as profile:
            torch.compile(f, fullgraph=True)(x).backward()
            torch.ice.synchronize()
        torch.testing.assert_close(x.grad.cpu().double(), exact.grad, atol=1e-4, rtol=1e-4)
        table = profile.key_averages().table(row_limit=-1)
        assert "Self ICE" in table and "iceLaunch" in table, table
    """
    run_python(code, **ICE, **DRIVERS[driver])


@pytest.mark.sweep
def test_a_cuda_script_sees_cuda(tmp_path):
    (tmp_path / "a.py").write_text("import torch; print(repr(torch.ones(1).cuda().device))")
    done = run_command("python -m torch_tenon run a.py", tmp_path, **ICE)
    assert done.stdout == "device(type='cuda', index=0)\n"


@pytest.mark.sweep
@pytest.mark.parametrize(("index", "framework"), [(0, "deepspeed"), (1, "lightning")])
def test_a_framework_trains_under_it(tmp_path, index, framework):
    script = blocks("frameworks.md", "python")[index]
    (tmp_path / "train.py").write_text(script.replace('"tenon"', '"ice"'))
    launch = "torchrun --standalone --nproc-per-node 2 train.py"
    done = run_command(launch, tmp_path, TENON_DRIVER="host", **ICE, **settings_for(framework))
    assert "ice:0" in done.stdout
