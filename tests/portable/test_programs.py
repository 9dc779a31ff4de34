"""How programs are compiled, cached on disk, and done without."""

import re
import textwrap

import pytest

from tests.portable.opencl import needs_pocl
from tests.sdk.vendor import run_forking
from tests.support import DRIVERS, once

pytestmark = [once, needs_pocl]

# Each run is a process of its own, which expects some of the counts of its programs.
PRELUDE = """
    import re, warnings
    from pathlib import Path

    os.environ.update({settings!r}, TENON_CACHE_DIR={folder!r}, TENON_STAGING="quiet")
    kernels = Path({folder!r}, "kernels")

    def counts():
        from torch_tenon import _C
        return _C.ops.portable_counts()

    def start(alteration="", warns=(), settings={{}}, **expected):
        def body():
            load(alteration, **settings)
            x = torch.linspace(-1, 1, 9)
            with warnings.catch_warnings(record=True, action="always") as caught:
                for _ in range(2):
                    torch.testing.assert_close(x.to("tenon").tanh().neg().cpu(), -x.tanh())
            assert len(caught) == len(warns), [str(each.message) for each in caught]
            for each, pattern in zip(caught, warns):
                assert re.search(pattern, str(each.message)), each.message
            assert expected.items() <= counts().items(), counts()
        return fork(body)

    def run(*args, **kwargs):
        join(start(*args, **kwargs))
"""


@pytest.fixture
def check(altered_compiler, tmp_path):
    prelude = textwrap.dedent(PRELUDE).format(settings=DRIVERS["opencl"], folder=str(tmp_path))
    return lambda code: run_forking(altered_compiler, prelude, code)


def test_the_cache_is_keyed_by_source_driver_and_device_and_survives_damage(check):
    check("""
        run(compiled=2, loaded_from_disk=0, launches=4)
        run(compiled=0, loaded_from_disk=2)
        first, second = kernels.iterdir()
        whole = first.read_bytes()
        flipped = whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:]
        for damaged in (b"", whole[: len(whole) // 2], flipped, second.read_bytes()):
            first.write_bytes(damaged)
            run(compiled=1, loaded_from_disk=1)
        run("first_load_fails", compiled=1, loaded_from_disk=1)
        run(compiled=0)
        run("is_another_device", compiled=2)
        run("is_another_version", compiled=2)
        run(settings={"TENON_OPENCL_GROUP_SIZE": "4"}, compiled=2)
        assert len(list(kernels.iterdir())) == 8
    """)


def test_ranks_fill_one_cache_at_the_same_time(check):
    check("""
        join(*[start(failed=0) for _ in range(4)])
        assert len(list(kernels.iterdir())) == 2
        run(compiled=0, loaded_from_disk=2)
    """)


def test_a_cache_that_cannot_be_written_warns_once(check):
    check("""
        kernels.write_text("a file")
        run(warns=[f"cannot be kept in {kernels}.*TENON_CACHE_DIR"], compiled=2)
        assert kernels.read_text() == "a file"
    """)


def test_the_cache_drops_its_oldest_entries_and_nothing_else(check):
    check("""
        kernels.mkdir()
        for age, name in enumerate(["new.kernel", "old.kernel", "notes.txt"], 1):
            with open(kernels / name, "wb") as sparse:
                sparse.truncate(600 << 20)
            os.utime(kernels / name, (0, 10**9 - age))
        run(compiled=2)
        assert sorted(path.name for path in kernels.glob("[no]*")) == ["new.kernel", "notes.txt"]
    """)


def test_a_source_that_fails_gives_its_log_once_and_takes_the_next_route(check):
    check("""
        log = r"(?s)aten::tanh.*next route.*error.*expected expression"
        run(settings={"REFUSED": "narrow(hyperbolic_tangent(x)"}, warns=[log], failed=1, launches=2)
        run("group_size_is_odd", warns=["group size 48"], launches=0)
    """)


def test_a_call_whose_last_program_fails_has_touched_nothing(check):
    """Batch norm updates its running statistics, and Adam its weights, only once."""
    check("""
        def step(device):
            norm = torch.nn.BatchNorm1d(3, momentum=0.5).to(device)
            wide = torch.nn.Parameter(torch.ones(2, dtype=torch.float64, device=device))
            optimizer = torch.optim.Adam([*norm.parameters(), wide], lr=0.1, fused=True)
            norm(torch.arange(12.0).view(4, 3).square().to(device))
            for weight in optimizer.param_groups[0]["params"]:
                weight.grad = torch.ones_like(weight)
            optimizer.step()
            return [t.detach().cpu() for t in (*norm.state_dict().values(), wide)]

        def body():
            load("", REFUSED="put(variances", TENON_OPENCL_FLOAT64="0")
            with pytest.warns(UserWarning, match="did not compile"):
                torch.testing.assert_close(step("tenon"), step("cpu"))
            staged = {row.op for row in torch.tenon.op_stats() if row.route == "staged"}
            assert {"aten::native_batch_norm", "aten::_fused_adam_"} <= staged
        join(fork(body))
    """)


def test_op_stats_shows_the_route_and_float64_takes_the_next_only_where_it_must(check):
    check("""
        def body():
            load("", TENON_OPENCL_FLOAT64="0")
            x = torch.arange(6.0, dtype=torch.float64).view(2, 3) / 7
            ours = x.to("tenon")
            assert torch.equal(ours.flip(1).cpu(), x.flip(1))
            torch.testing.assert_close(ours.exp().cpu(), x.exp())
            ours.clone()
            routes = {row.op: (row.route, row.portable) for row in torch.tenon.op_stats()}
            assert routes == {
                "aten::flip": ("driver", True),
                "aten::exp.out": ("staged", False),
                "aten::copy_": ("driver", False),
            }, routes
        join(fork(body))
    """)


def test_triton_is_loaded_before_the_runtime_can_lend_it_another_llvm(check, tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '3.5.0'")
    check("""
        import sys
        sys.path.insert(0, str(kernels.parent))

        def body():
            assert "triton" not in sys.modules
            load("")
            assert "triton" in sys.modules and not torch.tenon.is_initialized()
        join(fork(body))
    """)


def test_a_long_compilation_shows_its_progress(check):
    done = check('run("first_compilation_is_slow")')
    assert re.search(r"tenon: compiling kernels for .*: \d+ so far", done.stderr)
