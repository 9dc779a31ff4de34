"""The portable kernels on drivers that do what the ABI allows, and PoCL never does."""

import textwrap

import pytest

from tests.portable.opencl import needs_pocl
from tests.sdk.vendor import conformance, run_forking, verdicts
from tests.support import DRIVERS, once

pytestmark = [once, needs_pocl]


def run_altered(driver, alteration, folder, body):
    settings = {**DRIVERS["opencl"], "TENON_CACHE_DIR": str(folder)}
    start = f"def body():\n    load({alteration!r}, **{settings!r})\n"
    body = textwrap.indent(textwrap.dedent(body), "    ")
    run_forking(driver, start + body, "join(fork(body))")


@pytest.mark.sweep
@pytest.mark.parametrize(("group_size", "width"), [(1, 1), (1, 4), (1, 8), (1, 16), (64, 1)])
def test_the_least_limits_are_enough(altered_compiler, group_size, width):
    done = conformance(
        "--only=portable.matmul.large",
        "--only=portable.optimizer_step.adamw",
        altered_compiler,
        ALTERATION="has_the_least_limits",
        VECTOR_WIDTH=str(width),
        TENON_OPENCL_GROUP_SIZE=str(group_size),
    )
    assert list(verdicts(done.stdout).values()) == ["passed"] * 3
    assert "declined" not in done.stdout


def test_a_call_that_fails_midway_leaves_no_fault_for_a_later_one(altered_compiler, tmp_path):
    body = """
        x, good, bad = (torch.tensor([value]).to("tenon") for value in (7, 0, 5))
        with pytest.raises(RuntimeError, match="full") as caught:
            x.clone().scatter_add_(0, bad, x)
        # A caller may answer that by calling again, though some results may have been written.
        assert not isinstance(caught.value, torch.OutOfMemoryError)
        assert x.gather(0, good).item() == 7
    """
    run_altered(altered_compiler, "second_launch_fails", tmp_path, body)


@pytest.mark.sweep
def test_a_thread_does_not_wait_for_ever_on_a_compilation(altered_compiler, tmp_path):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        x = torch.ones(1).to("tenon")
        with ThreadPoolExecutor() as pool:
            assert [y.item() for y in pool.map(torch.neg, [x, x])] == [-1, -1]
    """
    run_altered(altered_compiler, "compilation_awaits_another", tmp_path, body)
