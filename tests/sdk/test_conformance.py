"""The tool against broken drivers. tests/drivers has it pass the host and sim drivers."""

import re
from xml.etree import ElementTree

import pytest

from tests.sdk.vendor import SIM, compile_driver, conformance, tenon, verdicts
from tests.support import once

pytestmark = once

# For each of altered_driver.c's faults, a check that must find it, and what that must say.
FAULTS = {
    "streams_skip_events": ("event.orders_streams", "ran ahead of the event"),
    "event_wait_does_nothing": ("event.wait_covers_its_work", "before the recorded work was done"),
    "event_wait_exits": ("event.unrecorded_is_done", "exited with status 0"),
    "release_leaks": ("memory.release_gives_it_back", "allocate gave TENON_OUT_OF_MEMORY"),
    "allocate_gives_no_reason": ("memory.refuses_too_much_and_says_why", "with no message"),
    "addresses_repeat": ("memory.allocations_stay_apart", "two allocations share addresses"),
    "offsets_have_32_bits": ("memory.past_4_gib", r"offset 2\^32"),
    "pitched_copy_writes_gaps": ("copy.pitched", r"byte \d+ of \d+ is wrong"),
    "copy_is_not_thread_safe": ("threads.share_a_stream", "four threads"),
    "bad_index_is_swallowed": ("kernel.gather.reports_bad_index", "not TENON_BAD_INDEX"),
    "cast_ignores_a_stride": ("kernel.cast", r"out\[.*\n +trial \d+\n +in: .* strides"),
    "matmul_ignores_beta": ("kernel.matmul.small", r"should be .*\n.*beta [02]"),
    "scales_ignore_the_depth": ("kernel.scaled_matmul.usual", r"should be .*\n.*blocks of 128"),
    "random_ignores_offset": ("kernel.random.uniform", r"should be .*\n.*offset [1-9]"),
    "empty_input_is_skipped": ("kernel.norm_backward", r"(?s)should be 0.*in: \w+\[0, "),
    "fill_declines_after_writing": ("kernel.fill", "declined, but wrote"),
    "fill_crashes": ("kernel.fill", "crashed: Aborted"),
    "all_reduce_moves_nothing": ("collective.reduces_every_way.world_2", r"rank \d: .*should be"),
    "broadcast_ignores_root": ("collective.moves_bytes.world_2", "broadcast: byte"),
    "query_hides_failure": ("collective.abort_ends_stuck_work.world_2", "query after abort"),
    "copy_is_missing": ("driver.starts", "copy are required"),
    "takes_refuses_in_vain": ("kernel.fill", "`takes` gave TENON_DECLINED.*kernel gave TENON_OK"),
    "takes_promises_in_vain": ("kernel.fill", "`takes` gave TENON_OK.*kernel gave TENON_DECLINED"),
    "extension_is_listed_twice": ("driver.extensions", "listed twice: altered.unknown"),
    "extension_has_no_version": ("driver.extensions", "altered.unknown has version 0"),
    "extension_has_no_owner": ("driver.extensions", "not of the form owner.subject: unknown"),
    "extension_has_no_size": ("driver.extensions", "extension 0 lacks its size"),
    "compiler_is_empty": ("driver.extensions", "tenon.compile needs target, compile"),
    "support_is_cut_short": ("driver.extensions", "tenon.support needs `takes`"),
    "extensions_in_minor_0": ("driver.extensions", "unless `abi_minor` is at least 1"),
    "next_major": ("driver.starts", "for ABI major 2"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_driver_fails(altered_driver, fault):
    check, complaint = FAULTS[fault]
    done = conformance("--only", check, altered_driver, check=False, ALTERATION=fault)
    assert (done.returncode, verdicts(done.stdout)[check]) == (1, "FAILED"), done.stdout
    assert re.search(complaint, done.stdout)


def test_the_same_driver_passes_those_checks_when_whole(altered_driver):
    checks = {check for check, _ in FAULTS.values()}
    done = conformance(*(f"--only={check}" for check in checks), altered_driver)
    assert verdicts(done.stdout) == dict.fromkeys(checks, "passed")


def test_a_hang_costs_one_check(altered_driver):
    only = ["--only=event.unrecorded_is_done", "--only=kernel.gather.reports_bad_index"]
    done = conformance(
        "--timeout=3", *only, altered_driver, check=False, ALTERATION="event_wait_hangs"
    )
    assert (done.returncode, [*verdicts(done.stdout).values()]) == (
        1,
        ["passed", "FAILED", "passed"],
    )
    assert "hung: no result after 3 s" in done.stdout


def test_junit_has_each_verdict(altered_driver, tmp_path):
    only = ["--only=memory.pinned", "--only=kernel.fill", "--only=kernel.scan"]
    report = tmp_path / "report.xml"
    arguments = ["conformance", altered_driver, "--junit", report, *only]
    done = tenon(*arguments, check=False, ALTERATION="fill_declines_after_writing")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "2 passed, 1 failed, 1 absent")
    (suite,) = ElementTree.parse(report).getroot()
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["4", "1", "1"]
    found = {f"{c.get('classname')}.{c.get('name')}": [each.tag for each in c] for c in suite}
    assert found == {
        "driver.starts": [],
        "memory.pinned": ["skipped"],
        "kernel.fill": ["failure"],
        "kernel.scan": [],
    }
    assert "\n        out: " in suite.find("*/failure").get("message")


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
        (["--rank-env=NAME", SIM], "takes NAME=VALUE"),
        (["--junit=/proc/absent/report.xml", SIM], "cannot write"),
    ],
)
def test_a_bad_command_line_is_named(arguments, message):
    done = conformance(*arguments, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
