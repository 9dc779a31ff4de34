"""Each check of an inner run fails on a small suite that has the fault which it looks for."""

import re
from pathlib import Path

import pytest

from tests.inner_run import run_pytest
from tests.support import child_environment, once

pytestmark = once

PASSES = "def test_passes(): pass"


def skips(reason, name="test_skips", condition="True"):
    return f"@pytest.mark.skipif({condition}, reason={reason!r})\ndef {name}(): pass"


def refused(message):
    return pytest.raises(pytest.fail.Exception, match=message)


@pytest.fixture
def run(tmp_path):
    def run(files, *arguments, **settings):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"import os, pytest\n{text}\n")
        settings |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": Path(__file__).parents[1]}
        return run_pytest(*arguments, folder=tmp_path, environment=child_environment(**settings))

    return run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "def test_sum(): assert 1 + 1 == 3",
            r"(?s)E +assert \(1 \+ 1\) == 3.*test_a.py::test_sum",
        ),
        ("import absent_module", "No module named 'absent_module'"),
        ("def test_crash(): os._exit(7)", "exited with 7"),
        (skips("later"), "ran nothing:\n0 passed, 0 failed, 1 skipped\n +1 skipped: later"),
    ],
    ids=["failure", "import", "crash", "only skips"],
)
def test_a_run_that_fails_or_does_nothing_says_why(run, text, message):
    with refused(message):
        run({"test_a.py": text}).require_success()


def test_only_the_expected_skips_are_allowed(run):
    done = run(
        {
            "test_a.py": "\n".join([PASSES, skips("no kernels"), skips("flaky", "test_marked")]),
            "test_b.py": "def test_late(): pytest.skip('bored')",
            "test_c.py": "pytest.importorskip('absent_module')",
            "test_d.py": "@pytest.mark.xfail(reason='broken')\ndef test_known(): assert False",
        }
    )
    done.require_success()
    with refused("should have run") as failure:
        done.require_only_skips(["^no kernels"])
    assert sorted(str(failure.value).split("\n  ")[1:]) == [
        "::test_c: collection skipped",
        "test_a::test_marked: flaky",
        "test_b::test_late: bored",
        "test_d::test_known: broken",
    ]
    done.require_only_skips(["^no kernels", "flaky|bored|collection|broken"])


def test_a_listed_file_must_run_something(run):
    files = {
        "ops/test_a.py": "",
        "ops/test_ab.py": PASSES,
        "ops/test_b.py": skips("runs elsewhere"),
        "ops/test_c.py": skips("no kernels"),
    }
    done = run(files, *files)
    done.require_each_to_run(["ops", "ops/test_ab.py", "ops/test_c.py"], excuses=["no kernels"])
    with refused(r"ran nothing:\n  ops/test_a.py\n  ops/test_b.py$"):
        done.require_each_to_run(files, excuses=["no kernels"])


def test_a_test_that_no_driver_runs_is_found(run):
    needs_sim = "'SIM' not in os.environ"
    files = {
        "test_a.py": skips("needs sim", "test_fine", needs_sim) + "\n" + skips("never"),
        "test_unlisted.py": skips("needs sim", condition=needs_sim),
    }
    host, sim = run(files, "--setup-plan"), run(files, "--setup-plan", "test_a.py", SIM="1")
    with refused("run on no driver") as failure:
        host.require_skips_to_run_in(sim, excuses=[])
    assert re.findall(r"\S+::\w+", str(failure.value)) == [
        "test_a::test_skips",
        "test_unlisted::test_skips",
    ]


def test_the_counts_reach_the_summary_from_a_worker(run):
    outer = """
from tests.inner_run import run_pytest
def test_outer(request):
    run_pytest("inner.py", folder=".", environment=os.environ).show_in_summary(request)
"""
    files = {
        "conftest.py": "from tests.inner_run import pytest_terminal_summary",
        "inner.py": "\n".join([PASSES, skips("no kernels"), "def test_fails(): assert False"]),
        "test_outer.py": outer,
    }
    done = run(files, "-p", "xdist.plugin", "--numprocesses=1")
    assert re.search(
        "inner runs =+\ntest_outer.py::test_outer: 1 passed, 1 failed, 1 skipped\n"
        " +1 skipped: no kernels\n",
        done.output,
    ), done.output
