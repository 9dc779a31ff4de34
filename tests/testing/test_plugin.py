"""The plugin, on a small checkout in PyTorch's style."""

import importlib.metadata
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.docs import blocks
from tests.inner_run import run_pytest
from tests.support import DRIVERS, child_environment, once, run_python
from torch_tenon.testing._expected import BUILT_IN, ExpectedFailures, locate

pytestmark = once

LIST = f"""
[[failure]]
reason = "It is known."
tests = ["folder/test_cases.py::TestPlain::test_listed_*"]
error = "known cause"
checkout = "1.9"
torch = "{torch.__version__}"

[[failure]]
reason = "It depends on the driver."
tests = ["*::test_sometimes"]
error = "known cause"
sometimes = true

[[failure]]
reason = "It hangs."
tests = ["*::test_never_run"]
run = false

[[failure]]
reason = "It fails in another checkout."
tests = ["*::test_other_version"]
error = "known cause"
checkout = "1.8"

[[failure]]
reason = "It fails with another torch."
tests = ["*::test_other_version"]
error = "known cause"
torch = "1.9"

[[failure]]
reason = "It fails on another kind of driver."
tests = ["*::test_other_version"]
error = "known cause"
synchronous = true
"""


def run_in(checkout, *arguments, first=(), settings=DRIVERS["sim3"]):
    (checkout / "test/folder").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("cases.py"), checkout / "test/folder/test_cases.py")
    (checkout / "version.txt").write_text("1.9.0a0\n")
    (checkout / "test/conftest.py").write_text("def pytest_configure(removed_argument): ...\n")
    (checkout / "ours.toml").write_text(LIST)
    options = ["-p", "torch_tenon.testing", "--expected-failures=ours.toml", "test/folder"]
    environment = child_environment(**settings)
    run = run_pytest(*first, *options, *arguments, folder=checkout, environment=environment)
    print(run.output)
    return run


def names(tests):
    return {test.partition("::")[2] for test in tests}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("checkout"), "-k", "not TestFatal")


def test_cudas_tests_dtypes_and_tolerances_apply_to_the_device(run):
    assert names(run.passed) == {
        "test_only_cuda_cuda",
        "test_dtypes_cuda_float16",
        "test_operator_neg_cuda_bfloat16",
        "test_method",
        "test_staged",
        "test_event",
        "test_sometimes",
    }


def test_what_did_not_use_the_device_is_no_pass(run):
    assert {test.partition("::")[2]: why for test, why in run.skipped.items()} == {
        "test_only_cpu_cuda": "Only runs on cpu",
        "test_operator_neg_cuda_float16": "Not on CUDA.",
        "test_forgets_the_device_cuda": "It passed without using the device.",
        "test_cpu": "It passed without using the device.",
        "test_listed_failure": "It is known.",
        "test_listed_subtest": "It is known.",
        "test_never_run": "Not run: It hangs.",
    }


def test_only_the_listed_failure_is_excused_and_a_pass_is_reported(run):
    assert run.status == 1
    assert names(run.failed) == {
        "test_late_failure",
        "test_listed_with_another_failure",
        "test_listed_pass",
        "test_subtest",
        "test_other_version",
        "test_pytorch_expects_a_failure",
    }
    assert "ours.toml expects another failure: known cause" in run.output
    assert "ours.toml says: It is known." in run.output


def test_the_summary_counts_each_test_once_and_groups_the_reasons(run):
    summary = run.output.partition("PyTorch's tests on tenon, with the driver sim")[2]
    for line in (
        "2  It passed without using the device.",
        "2  It is known.",
        "1  It depends on the driver.",
        "1  aten::linalg_inv_ex",
        "test_cases.py: 7 passed, 4 failed, 2 passed unexpectedly, 2 failed as expected, 5 skipped",
    ):
        assert line in summary


@pytest.mark.sweep
def test_a_crash_or_a_hang_costs_one_test(tmp_path):
    run = run_in(tmp_path, "-k", "TestFatal", "--hang-timeout=10")
    assert names(run.failed) == {"test_1_crash", "test_2_hang"}
    assert names(run.passed) == {"test_3_after_both"}
    assert re.search(r"Timeout.*in test_2_hang", run.output, re.DOTALL)


@pytest.mark.sweep
@pytest.mark.parametrize("workers", [(), ("-p", "no:xdist")], ids=["worker", "no worker"])
def test_a_vendors_package_chooses_the_name_and_the_driver(tmp_path, run, workers):
    (tmp_path / "torch_acme.py").write_text(
        "from torch_tenon_vendor import register\nregister(__name__, device='acme', driver='sim')"
    )
    first = ("-p", "torch_acme", *workers)
    renamed = run_in(tmp_path, "-k", "not TestFatal", first=first, settings={})
    assert "PyTorch's tests on acme, with the driver sim" in renamed.output
    assert names(renamed.passed) == names(run.passed) != set()
    assert names(renamed.failed) == names(run.failed)


@pytest.mark.sweep
def test_nothing_runs_without_a_device(tmp_path):
    run = run_in(tmp_path, settings={"TENON_DRIVER": "absent"})
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert re.search("torch_tenon.testing: .*absent", run.output)


def test_no_entry_point_loads_the_plugin():
    plugins = importlib.metadata.entry_points(group="pytest11")
    assert not [plugin for plugin in plugins if "tenon" in plugin.value]


@pytest.mark.sweep
def test_an_import_changes_nothing_and_a_late_start_is_refused():
    done = run_python(
        """
        from torch_tenon.testing import _plugin, _table
        from torch.testing._internal.common_utils import TEST_CUDA
        import torch
        assert torch.ones(1, device="tenon").device.type == "tenon"
        assert not torch.ones(1, device="tenon").is_cuda
        _table.turn_on()
        """,
        check=False,
    )
    assert "was imported before the plugin started" in done.stderr


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[[failure", "Expected"),
        ("[[failures]]", r"only \[\[failure\]\]"),
        ("failure = [1]", "entry 1: it must be a table"),
        ("[[failure]]\ntests = ['a']\nerror = 'b'", "no 'reason'"),
        ("[[failure]]\nreason = 'a'\ntests = ['a']", "no 'error'"),
        ("[[failure]]\ntests = 'a'", "'tests' must be a list"),
        ("[[failure]]\ncheckout = 2.6", "'checkout' must be a str"),
        ("[[failure]]\nreasons = 'a'", "'reasons' is not one of"),
        ("[[failure]]\nreason = 'a'\ntests = [1]\nrun = false", "each of its 'tests'"),
        ("[[failure]]\nreason = 'a'\ntests = ['a']\nerror = '('", "unterminated"),
        (None, "No such file"),
    ],
)
def test_a_bad_list_is_refused_with_its_place(tmp_path, text, complaint):
    file = tmp_path / "bad.toml"
    if text is not None:
        file.write_text(text)
    with pytest.raises(ValueError, match=f"bad.toml.*{complaint}"):
        ExpectedFailures([file])


def test_a_vendors_entry_comes_before_the_built_in_one(tmp_path):
    [example] = blocks("pytorch-tests.md", "toml")
    (vendors := tmp_path / "acme.toml").write_text(example)
    test = "test_indexing.py::TestIndexingCUDA::test_index_put_large_indices_cuda"
    assert ExpectedFailures(BUILT_IN).find(test, "2.6").file == BUILT_IN[0]
    assert ExpectedFailures([vendors, *BUILT_IN]).find(test, "2.6").file == vendors


@pytest.mark.sweep
def test_an_entry_can_apply_to_synchronous_drivers_alone():
    test = "test_cuda.py::TestCuda::test_record_stream"
    assert "still busy" in ExpectedFailures(BUILT_IN).find(test, "2.6").reason


def test_a_file_outside_a_checkout_goes_by_its_name(tmp_path):
    assert locate(tmp_path / "test/test_one.py") == ("test_one.py", None)
