"""A patch that bypasses torch's code says how far it was checked."""

import ast
import inspect
import textwrap
import tomllib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from tests import ranks
from tests.docs import ROOT
from tests.support import once, run_python
from torch_tenon.patches._patch import Patch, Target
from torch_tenon.patches._registry import REGISTRY
from torch_tenon.patches._table import SECTIONS, TABLE


@pytest.mark.parametrize("version", [None, "", "latest", "2"])
def test_a_row_that_bypasses_cannot_be_made_without_the_version(version):
    target = Target(("torch:add",), "...", print, bypasses_original=True)
    with pytest.raises(ValueError, match="'add' bypasses torch's code, so it must state"):
        Patch("add", "", (target,), checked_with=version)


def always_uses(node, name):
    match node:
        case ast.Name():
            return node.id == name
        case ast.IfExp():
            branches = always_uses(node.body, name) and always_uses(node.orelse, name)
            return branches or always_uses(node.test, name)
        case ast.BoolOp():
            return always_uses(node.values[0], name)
        case ast.FunctionDef() | ast.Lambda():
            return False
    return any(always_uses(child, name) for child in ast.iter_child_nodes(node))


def can_return_without(statements, name):
    for index, each in enumerate(statements):
        if isinstance(each, ast.If) and not always_uses(each.test, name):
            rest = statements[index + 1 :]
            return any(can_return_without(way + rest, name) for way in (each.body, each.orelse))
        if isinstance(each, ast.Raise) or always_uses(each, name):
            return False
        if isinstance(each, ast.Return):
            return True
    return True


def bypasses(target):
    """Whether its source has a way past the original, or runs an altered copy of that."""
    function, bound = target.replacement, ()
    if hasattr(function, "func"):
        function, bound = function.func, function.args
    source = textwrap.dedent(inspect.getsource(function))
    original = list(inspect.signature(function).parameters)[len(bound)]
    return "with_globals(" in source or can_return_without(ast.parse(source).body[0].body, original)


def test_every_row_whose_code_bypasses_torchs_states_the_version():
    libraries = ("hugging_face", "deepspeed", "lightning", "torchtitan")
    rows = [row for row in TABLE if not any(row in SECTIONS[each] for each in libraries)]
    found = {
        row.name: row.checked_with
        for row in rows
        if any(bypasses(target) for target in row.targets if not target.substitutes)
    }
    assert {"gather_object", "debug_wrapper", "power_sgd"} <= found.keys()
    assert [name for name, version in found.items() if not version] == [], "add `checked_with`"


def test_the_rows_were_checked_with_the_newest_torch_that_the_project_checks():
    newest = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["tenon"]["newest-torch"]
    assert [row.name for row in TABLE if row.checked_with not in (None, newest)] == []


@once
def test_on_a_newer_torch_a_row_works_and_warns_once_at_its_first_use():
    code = """
        import sys, types, warnings, torch, torch.distributed as dist

        torch.__version__ = "9.0.0"
        sys.modules["torch_tenon._build"] = types.SimpleNamespace(TORCH_VERSION="9.0.0")
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            from torch_tenon import patches

            dist.init_process_group("tenon", store=dist.HashStore(), rank=0, world_size=1)
            dist.barrier()
        with warnings.catch_warnings(record=True, action="always") as warned:
            for value in range(3):
                dist.gather_object(value, got := [None])
                assert got == [value]
                with patches.disabled():
                    pass
        (warning,) = warned
        print(warning.filename, warning.message)
        print(*(f"{each.name}: {each.state}, {each.detail}." for each in patches.status()))
    """
    version = next(row.checked_with for row in TABLE if row.name == "gather_object")
    warning, status = run_python(code).stdout.splitlines()
    assert warning.startswith("<string> ")
    assert f"'gather_object' only up to torch {version}, and this is torch 9.0.0" in warning
    assert f"gather_object: applied, checked only up to torch {version}." in status
    assert "barrier: applied, ." in status


def test_the_switch_of_attentions_fast_path_warns_once_on_a_newer_torch(monkeypatch):
    monkeypatch.setattr(REGISTRY._rows["attention_fast_path"], "owes_warning", True)
    with warnings.catch_warnings(record=True, action="always") as warned:
        assert [torch.backends.mha.get_fastpath_enabled() for _ in range(2)] == [True, True]
    (warning,) = warned
    assert "checked its patch 'attention_fast_path' only up to" in str(warning.message)


def recovers_with_fsdp1(rank, world):
    from torch_tenon.distributed import reinit_process_group

    model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("tenon", rank))
    # As on a newer torch, which FSDP itself must not be told of.
    REGISTRY._rows["fsdp_reset"].owes_warning = True
    model(torch.ones(2, device="tenon")).sum().backward()
    torch.tenon.synchronize()
    dist.barrier()
    with warnings.catch_warnings(record=True, action="always") as warned:
        for _ in range(2):
            dist.group.WORLD.abort()
            reinit_process_group()
    return [str(each.message) for each in warned], next(model.parameters()).grad is None


@once
@pytest.mark.parametrize(
    ("disabled", "warning", "count"),
    [("", "checked its patch 'fsdp_reset' only up to", 1), ("fsdp_reset", "Build that model", 2)],
)
def test_fsdps_reset_warns_on_a_newer_torch_and_when_it_is_off(disabled, warning, count):
    with ranks.Ranks(2, TENON_DRIVER="host", TENON_DISABLE_PATCHES=disabled) as pair:
        for warned, was_reset in pair.run(recovers_with_fsdp1):
            assert [warning in each for each in warned] == [True] * count
            assert was_reset == (not disabled)
