"""The registry, on a small library that each test gets anew."""

import functools
import importlib
import inspect
import sys
import threading
import types
import warnings

import pytest
import torch

from torch_tenon import __version__
from torch_tenon.patches._patch import Patch, Target
from torch_tenon.patches._registry import Registry
from torch_tenon.patches._substitutes import as_class, as_property

NAMES = ("toy.core:double", "toy:double")
CORE = """
def double(x, times=2):
    return times * x

class Box:
    def get(self):
        return "stock"

    label = property(get)
"""


def _plus_one(stock, *args, **kwargs):
    return stock(*args, **kwargs) + 1


def _loud(stock, self):
    return stock(self).upper()


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").write_text("from toy.core import double\n")
    (tmp_path / "toy/core.py").write_text(CORE)
    (tmp_path / "toy/late.py").write_text(CORE)
    (tmp_path / "toy/user.py").write_text("from toy.core import double\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield importlib.import_module("toy")
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


def registry_of(rows, disabled=""):
    patches = Registry()
    patches.load([*rows, patches.import_hook_row], disabled)
    return patches


def registry(*targets, disabled="", **versions):
    targets = targets or (Target(NAMES, "x, times", _plus_one),)
    return registry_of([Patch("plus", "For the test.", targets, **versions)], disabled)


def state(patches):
    return patches.status()[0].state


def test_dynamo_traces_a_patched_method_and_property(toy):
    method = Target(("toy.core:Box.get",), "self", _loud)
    label = Target(("toy.core:Box.label",), "...", as_property(_loud), substitutes=True)
    registry(method, label).apply()
    box = toy.core.Box()
    read = torch.compile(lambda x: (x + 1, box.get(), box.label), backend="eager", fullgraph=True)
    assert read(torch.ones(1))[1:] == ("STOCK", "STOCK")


def test_apply_is_idempotent_and_revert_restores_the_same_object(toy):
    stock, patches = toy.double, registry()
    patches.apply()
    patches.apply()
    assert toy.double is toy.core.double
    assert (toy.double(5), state(patches)) == (11, "applied")
    assert inspect.signature(toy.double) == inspect.signature(stock)
    assert {stock: "found"}[toy.double] == "found"
    patches.revert()
    patches.revert()
    assert toy.double is toy.core.double is stock
    assert state(patches) == "reverted"


def test_a_copied_name_follows_the_patch(toy):
    patches = registry(Target((*NAMES, "toy.user:double"), "x, times", _plus_one))
    stock = toy.double
    patches.apply()
    copied, user = toy.double, importlib.import_module("toy.user")
    with patches.disabled():
        assert copied(5) == 10
        assert user.double is stock
    assert copied(5) == user.double(5) == 11


def test_disabled_nests_survives_errors_and_revives_nothing(toy):
    patches = registry()
    patches.apply()
    with patches.disabled():
        with patches.disabled("plus"):
            pass
        assert toy.double(5) == 10
    with pytest.raises(ZeroDivisionError), patches.disabled():
        toy.double(1 / 0)
    assert toy.double(5) == 11
    patches.revert()
    with patches.disabled():
        pass
    assert toy.double(5) == 10


def test_a_patch_waits_for_its_module(toy):
    patches = registry(Target(("toy.late:Box.get",), "self", _loud))
    patches.apply()
    assert state(patches) == "waiting"
    assert "toy.late" not in sys.modules
    from toy.late import Box

    assert (Box().get(), state(patches)) == ("STOCK", "applied")
    assert isinstance(toy.late.__loader__, importlib.machinery.SourceFileLoader)


def test_a_patch_waits_for_a_module_that_is_loading_the_plugin(toy, tmp_path):
    toy.patches = registry(Target(("toy.early:double",), "x, times", _plus_one))
    (tmp_path / "toy/early.py").write_text("import toy\n" + "toy.patches.apply()\n" * 2 + CORE)
    importlib.invalidate_caches()
    from toy.early import double

    assert (double(1), state(toy.patches)) == (3, "applied")
    assert type(toy.early.__spec__) is type(toy.__spec__)


@pytest.mark.parametrize(
    ("parameters", "outcome"),
    [("x, times?", "applied"), ("x, times, more?", "applied"), ("x, more?", "skipped")],
)
@pytest.mark.filterwarnings("ignore:.*skipped its patch")
def test_a_parameter_may_be_in_only_some_versions(toy, parameters, outcome):
    patches = registry(Target(NAMES, parameters, _plus_one))
    patches.apply()
    assert state(patches) == outcome


def test_a_patch_reverted_while_it_waits_stays_off(toy):
    patches = registry(Target(("toy.late:Box.get",), "self", _loud))
    patches.apply()
    patches.revert()
    assert importlib.import_module("toy.late").Box().get() == "stock"


@pytest.mark.parametrize(
    ("misfit", "cause"),
    [
        (Target(("toy.core:gone",), "x", _plus_one), "toy.core:gone does not exist"),
        (Target(("toy.core:Gone.get",), "self", _loud), "Gone.get does not exist"),
        (Target(("toy.core:Box.get", "toy:get"), "self", _loud), "toy:get does not exist"),
        (Target(("toy.core:Box.get",), "self, key", _loud), r"takes \(self\), not \(self, key\)"),
        (Target(("toy.core:Box.get",), "this, ...", _loud), r"takes \(self\)"),
        (Target(("torch:to_dlpack",), "tensor, copy", _loud), r"takes \(tensor\)"),
        (Target(("builtins:str.upper",), "self", _loud), "upper cannot be replaced"),
    ],
)
def test_a_misfit_skips_the_whole_patch_with_one_warning(toy, misfit, cause):
    stock, patches = toy.double, registry(Target(NAMES, "x, times", _plus_one), misfit)
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        patches.apply()
    with warnings.catch_warnings(action="error"):
        patches.apply()
    assert len(warned) == 1
    assert all(
        word in str(warned[0].message) for word in ("'plus'", __version__, torch.__version__)
    )
    assert toy.double is toy.core.double is stock
    assert state(patches) == "skipped"


def test_a_patch_for_later_versions_is_left_off(toy):
    patches = registry(since="99.0")
    patches.apply()
    assert (toy.double(5), state(patches)) == (10, "inapplicable")


def test_a_patch_is_unchecked_only_on_a_later_minor_version():
    patch = Patch("plus", "", (Target(NAMES, "x, times", _plus_one),), checked_with="2.16")
    versions = ["2.9.1", "2.16.3+cu130", "2.17.0a0+git", "3.0.0"]
    assert [patch.is_unchecked_on(each) for each in versions] == [False, False, True, True]


def test_an_unchecked_patch_does_not_break_a_compiled_graph(toy):
    patches = registry(checked_with="2.0")
    patches.apply()
    compiled = torch.compile(lambda x: toy.double(x), backend="eager", fullgraph=True)
    assert compiled(torch.tensor(5)) == 11
    with pytest.warns(RuntimeWarning, match="'plus' only up to torch 2.0"):
        assert toy.double(5) == 11


def test_a_patch_that_has_to_wait_brings_the_import_hook_back(toy):
    finders, patches = list(sys.meta_path), registry(Target(("toy.late:Box.get",), "self", _loud))
    patches.apply()
    patches.revert()
    assert sys.meta_path == finders
    patches.apply("plus")
    assert [each.state for each in patches.status()] == ["waiting", "applied"]
    assert importlib.import_module("toy.late").Box().get() == "STOCK"


def test_a_module_that_was_imported_without_the_hook_is_patched_afterwards(toy):
    patches = registry(Target(("toy.late:Box.get",), "self", _loud))
    patches.apply()
    with patches.disabled("import_hook"):
        box = importlib.import_module("toy.late").Box()
        assert (box.get(), state(patches)) == ("stock", "waiting")
        assert "import_hook is off, so call apply()" in patches.status()[0].detail
    assert box.get() == "STOCK"


def test_a_patch_goes_on_waiting_for_a_module_that_is_blocked(toy):
    patches = registry(Target(("toy.late:Box.get",), "self", _loud))
    sys.modules["toy.late"] = None
    patches.apply()
    assert state(patches) == "waiting"


def test_a_row_needs_targets_or_a_setting():
    with pytest.raises(ValueError, match="'empty' needs either targets or a setting"):
        Patch("empty", "")


def tenfold(function):
    return lambda *given, **named: 10 * function(*given, **named)


def test_an_earlier_patch_of_another_library_is_kept(toy):
    stock = toy.double
    toy.double = theirs = tenfold(stock)
    patches = registry()
    patches.apply()
    assert (toy.double(5), toy.core.double(5)) == (101, 11)
    patches.revert()
    assert toy.double is theirs
    assert toy.core.double is stock


def test_a_later_patch_of_another_library_is_not_undone(toy):
    patches = registry()
    patches.apply()
    toy.double = theirs = tenfold(toy.double)
    patches.revert()
    assert toy.double is theirs
    assert toy.double(5) == 100
    patches.apply()
    assert toy.double(5) == 110


def test_a_patch_that_would_hide_another_librarys_gives_way(toy):
    toy.double = theirs = functools.wraps(toy.double)(tenfold(toy.double))
    patches = registry(
        Target(NAMES, "x, times", _plus_one, bypasses_original=True), checked_with="99.0"
    )
    with pytest.warns(RuntimeWarning, match="another library has patched toy:double"):
        patches.apply()
    assert toy.double is theirs
    assert isinstance(toy.core.double, types.FunctionType)


def test_the_environment_disables_a_patch_until_it_is_named(toy):
    with pytest.warns(UserWarning, match="no patch 'pluss'. The patches are plus"):
        patches = registry(disabled=" plus, pluss,")
    patches.apply()
    assert (toy.double(5), state(patches)) == (10, "disabled")
    patches.apply("plus")
    assert toy.double(5) == 11
    with pytest.raises(ValueError, match="no patch 'minus'"):
        patches.revert("minus")


def test_threads_never_stack_a_patch_or_lose_the_original(toy):
    stock, patches, seen = toy.double, registry(), set()

    def churn():
        for _ in range(200):
            patches.apply()
            seen.add(toy.double(5))
            patches.revert()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    threads = [threading.Thread(target=churn) for _ in range(4)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert {11} <= seen <= {10, 11}
    assert toy.double is toy.core.double is stock


def test_a_group_is_off_until_it_is_named(toy):
    rows = [
        Patch("plus", "", (Target(NAMES, "x, times", _plus_one),), group="extras"),
        Patch("loud", "", (Target(("toy.core:Box.get",), "self", _loud),), group="extras"),
    ]
    patches = registry_of(rows, "loud")
    patches.revert()
    patches.apply()
    assert (toy.double(5), state(patches)) == (10, "off")
    patches.apply("extras")
    with patches.disabled():
        assert toy.double(5) == 10
    assert (toy.double(5), toy.core.Box().get()) == (11, "stock")
    patches.revert()
    patches.apply()
    assert toy.double(5) == 10


def test_an_inherited_method_is_patched_on_the_subclass_alone(toy):
    toy.Crate = type("Crate", (toy.core.Box,), {})
    patches = registry(Target(("toy:Crate.get",), "self", _loud))
    patches.apply()
    assert (toy.Crate().get(), toy.core.Box().get()) == ("STOCK", "stock")
    patches.revert()
    assert "get" not in vars(toy.Crate)


def test_a_property_and_a_class_are_substituted_and_an_optional_name_may_be_absent(toy):
    box = toy.core.Box
    box.label = label = property(box.get)
    patches = registry(
        Target(("toy.core:Box.label",), "...", as_property(_loud), substitutes=True),
        Target(("toy.core:gone", "toy:double"), "x, times", _plus_one, optional=True),
    )
    patches.apply()
    assert (box().label, toy.double(5)) == ("STOCK", 11)
    patches.revert()
    assert vars(box)["label"] is label

    made = box()
    substitute = as_class(box, lambda: made, box)
    derived = type("Derived", (substitute,), {})
    assert substitute() is made
    assert all(isinstance(each, substitute) for each in (made, derived()))
    assert (derived().get(), isinstance(made, derived)) == ("stock", False)
