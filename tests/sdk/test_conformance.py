"""The tool against broken drivers. tests/drivers has it pass the host and sim drivers."""

import re
from xml.etree import ElementTree

import pytest

from tests.portable.opencl import needs_pocl
from tests.sdk.planted.faults import FAULTS
from tests.sdk.vendor import HERE, SIM, compile_driver, conformance, tenon, verdicts
from tests.support import once

pytestmark = once

SOURCES = sorted((HERE / "planted").glob("*.c"))

# The faults that run by default: one of each way in which a check can find one.
SAMPLE = {
    "allocate_throws",
    "cast_ignores_a_stride",
    "event_wait_drops_failures",
    "event_wait_exits",
    "fill_crashes",
    "fill_keeps_its_arguments",
    "entry_point_opens_the_chip",
    "matmul_shares_arguments",
    "next_major",
    "query_hides_failure",
    "scratch_is_kept",
    "shapes_forget_a_result",
    "stream_poll_blocks",
    "threads_share_words",
}

# A wrong result breaks its kernel's rule. The tool can only suspect that one of these is the cause.
SUSPECTED = {"kernel.empty", "kernel.precision", "kernel.rounding", "kernel.strides"}


def settings(driver="sim", fault=""):
    library = SIM.with_name(f"libtenon_{driver}.so")
    return {"PLANTED_IN": str(library), "PLANTED": fault, "TENON_OPENCL_GROUP_SIZE": "64"}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    path = tmp_path_factory.mktemp("planted") / "libplanted.so"
    flags = ["-D_GNU_SOURCE", "-DTENON_ABI_MINOR=1", "-fvisibility=hidden", "-ldl", "-pthread"]
    return compile_driver(path, *SOURCES, *flags)


def case(fault):
    marks = [needs_pocl] * (fault.driver == "opencl") + [pytest.mark.sweep] * (
        fault.name not in SAMPLE
    )
    return pytest.param(fault, marks=marks, id=f"{fault.name}-{fault.check}")


@pytest.mark.parametrize("fault", [case(fault) for fault in FAULTS])
def test_a_broken_driver_fails_by_the_rule_that_it_breaks(planted, fault):
    # The check of a group's timeout takes 4 s on a correct driver.
    seconds = 8 if fault.complaint == "hung" else 60
    options = ["--strict", f"--timeout={seconds}", f"--only={fault.check}"]
    done = conformance(*options, planted, check=False, **settings(fault.driver, fault.name))
    assert (done.returncode, [*verdicts(done.stdout).values()][-1]) == (1, "FAILED"), done.stdout
    verb = "probably by breaking" if fault.rule in SUSPECTED else "breaks"
    citation = rf"{verb} the rule {re.escape(fault.rule)}, of \S+:\n +\w"
    assert re.search(citation, done.stdout), done.stdout
    assert re.search(fault.complaint, done.stdout), done.stdout


@pytest.mark.sweep
@pytest.mark.parametrize("driver", ["sim", "host", pytest.param("opencl", marks=needs_pocl)])
def test_the_same_driver_passes_those_checks_when_whole(planted, driver):
    only = {f"--only={fault.check}" for fault in FAULTS if fault.driver == driver}
    found = verdicts(conformance("--strict", *only, planted, **settings(driver)).stdout)
    # Their faults are to claim what sim lacks.
    lacking = {"memory.host_addressable", "fork.before_start"} if driver == "sim" else set()
    assert {name for name, verdict in found.items() if verdict != "passed"} == lacking


def test_every_rule_has_a_planted_fault():
    rows = [line.split()[:2] for line in conformance("--rules").stdout.splitlines()]
    assert sorted(rule for rule, _ in rows) == sorted({fault.rule for fault in FAULTS})
    include = HERE.parents[1] / "sdk/include"
    headers = {str(h.relative_to(include)) for h in include.rglob("*.h")}
    assert {source for _, source in rows} == {*headers, "docs/writing-a-driver.md"}


def test_every_planted_fault_is_tried():
    in_sources = set(re.findall(r'Is\("(\w+)"\)', "".join(path.read_text() for path in SOURCES)))
    assert (in_sources | SAMPLE) - {fault.name for fault in FAULTS} == {"refuses_a_child"}


def test_a_hang_names_its_rule_and_costs_one_check(planted):
    only = ["--only=fork.after_start", "--only=kernel.gather.reports_bad_index"]
    done = conformance(
        "--timeout=2", *only, planted, check=False, **settings(fault="hangs_after_fork")
    )
    assert (done.returncode, [*verdicts(done.stdout).values()]) == (
        1,
        ["passed", "FAILED", "passed"],
    )
    assert "hung: no result after 2 s\n        breaks the rule fork.after_start" in done.stdout


def test_a_driver_may_refuse_a_forked_child(planted):
    done = conformance("--only=fork.after_start", planted, **settings(fault="refuses_a_child"))
    assert re.search("passed  fork.after_start +it refuses the child: it was forked", done.stdout)


def test_junit_has_each_verdict(planted, tmp_path):
    only = ["--only=memory.host_addressable", "--only=kernel.fill", "--only=kernel.scan"]
    report = tmp_path / "report.xml"
    arguments = ["conformance", planted, "--junit", report, *only]
    done = tenon(*arguments, check=False, **settings(fault="fill_declines_after_writing"))
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "2 passed, 1 failed, 1 absent")
    (suite,) = ElementTree.parse(report).getroot()
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["4", "1", "1"]
    found = {f"{c.get('classname')}.{c.get('name')}": [each.tag for each in c] for c in suite}
    assert found == {
        "driver.starts": [],
        "memory.host_addressable": ["skipped"],
        "kernel.fill": ["failure"],
        "kernel.scan": [],
    }
    assert "\n        out: " in suite.find("*/failure").get("message")
    assert "the rule kernel.decline" in suite.find("*/failure").get("message")


def test_a_driver_is_named_as_in_tenon_driver():
    done = tenon("conformance", "sim", "--only", "collective.keeps_nan.*", TENON_SIM_LEVEL="1")
    assert [*verdicts(done.stdout).values()] == ["passed", "absent"]
    done = tenon("conformance", "smi", check=False)
    assert done.returncode == 2
    assert re.search("'smi' names no driver.*host, opencl, sim", done.stderr)


def test_what_is_no_driver_fails_with_the_reason(tmp_path):
    (tmp_path / "text.so").write_text("text")
    compile_driver(tmp_path / "empty.so", "-x", "c", "/dev/null")
    for name, reason in [
        ("absent.so", "No such file"),
        ("text.so", "too short"),
        ("empty.so", "exports no tenon_driver()"),
    ]:
        done = conformance(name, check=False, cwd=tmp_path)
        assert (done.returncode, verdicts(done.stdout)) == (1, {"driver.starts": "FAILED"})
        assert reason in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name one driver"),
        (["--only=kernels.*", SIM], "no check matches 'kernels.*'"),
        (["--timeout=soon", SIM], "not 'soon'"),
        (["--time", "--only=kernel.fill", SIM], "no check matches"),
        (["--time", "--junit=report.xml", SIM], "writes no JUnit"),
        (["--rank-env=NAME", SIM], "takes NAME=VALUE"),
        (["--junit=/proc/absent/report.xml", SIM], "cannot write"),
    ],
)
def test_a_bad_command_line_is_named(arguments, message):
    done = conformance(*arguments, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
