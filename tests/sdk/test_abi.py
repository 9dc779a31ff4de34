"""A driver built once keeps working. frozen/ has each released header, which is never edited."""

import re

import pytest

from tests.sdk.vendor import FROZEN, ROOT, SDK, compile_driver, conformance, run, tenon, verdicts
from tests.support import once, run_python

pytestmark = once

C99, CPP = ["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]
each_frozen = pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.name)

PROGRAM = r"""
#include <tenon/driver.h>
#include <stdio.h>
#ifdef __cplusplus
#include <typeinfo>
#define TYPE(s, f) typeid(decltype(s::f)).name()
#else
#define TYPE(s, f) ""
#endif
#define FIELD(s, f) \
  printf(#s "." #f " %%zu %%zu %%s\n", offsetof(s, f), sizeof(((s*)0)->f), TYPE(s, f));
#define STRUCT(s) printf(#s " %%zu\n", sizeof(s));
#define VALUE(name) printf(#name " %%lld\n", (long long)(name));
int main(void) { %s return 0; }
"""


def describe(include, compiler, folder):
    """Each constant's value, each struct's size, and each field's offset, size and C++ type."""
    text = re.sub(r"/\*.*?\*/", "", (include / "tenon/driver.h").read_text(), flags=re.S)
    lines = [f"VALUE({name})" for name in re.findall(r"(TENON_\w+) (?:=|\(?-?\d)", text)]
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.S):
        lines.append(f"STRUCT({struct})")
        for declaration in body.split(";"):
            function = re.findall(r"\(\*(\w+)\)", declaration)[:1]
            names = function or re.findall(r"(\w+)(?:\[\d+\])?\s*(?:,|$)", declaration)
            lines += [f"FIELD({struct}, {name})" for name in names]
    flags = ["-pedantic-errors", "-Wall", "-Wextra", "-Werror", f"-I{include}"]
    run(*compiler, *flags, "-o", folder / "describe", "-", input=PROGRAM % "\n".join(lines))
    rows = [line.split() for line in run(folder / "describe").stdout.splitlines()]
    return {name: facts for name, *facts in rows}


def breaches(old, new, listed):
    """How `new` fails to be `old` with additions at the ends, each of them in the text `listed`."""
    found = []
    for name, facts in old.items():
        may_grow = name == "TENON_ABI_MINOR" or f"{name}.size" in old
        if name not in new or (new[name] != facts and not may_grow):
            found.append(f"{name} has changed")
    added = [name for name in new if name not in old and f"{name}.size" not in new]
    for name in added:
        struct, _, field = name.partition(".")
        # An older driver's `size` covers its last padding, so no new field may lie there.
        if field and struct in old and int(new[name][0]) < int(old[struct][0]):
            found.append(f"{name} lies inside the old struct")
        if (not field or struct in old) and f'"{name}"' not in listed:
            found.append(f"{name} is not in the list of additions")
    if added and int(new["TENON_ABI_MINOR"][0]) <= int(old["TENON_ABI_MINOR"][0]):
        found.append("the minor has not grown")
    return found


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return describe(SDK / "include", CPP, tmp_path_factory.mktemp("abi"))


def test_the_header_means_the_same_in_c99_and_cpp(current, tmp_path):
    in_c = describe(SDK / "include", C99, tmp_path)
    assert in_c == {name: facts[:2] for name, facts in current.items()}
    assert in_c["TenonDriver.collectives"] == ["48", "8"]


def test_every_struct_starts_with_its_size(current):
    structs = [name for name in current if name.startswith("Tenon") and "." not in name]
    assert {current[f"{struct}.size"][0] for struct in structs} == {"0"}


def test_level_1_has_at_most_twenty_functions(current):
    assert sum(name.startswith("TenonRuntime.") for name in current) - 1 <= 20


@each_frozen
def test_the_header_has_only_grown(frozen, current, tmp_path):
    listed = (ROOT / "device/driver/abi_additions.cc").read_text()
    assert breaches(describe(frozen, CPP, tmp_path), current, listed) == []


def test_a_breach_would_be_noticed(current, tmp_path):
    text = (SDK / "include/tenon/driver.h").read_text()
    for old, new in [
        ("double alpha, beta;", "double beta, alpha;"),
        ("  double scale;", "  int64_t scale;"),
        ("TENON_LERP = 35", "TENON_LERP = 38"),
        ("} TenonScan;", "int32_t reverse; } TenonScan;"),
        ("} TenonCast;", "int32_t saturate; } TenonCast;"),
    ]:
        text = text.replace(old, new)
    (tmp_path / "tenon").mkdir()
    (tmp_path / "tenon/driver.h").write_text(text)
    assert breaches(current, describe(tmp_path, CPP, tmp_path), '"TenonScan.reverse"') == [
        "TENON_LERP has changed",
        "TenonMatmul.alpha has changed",
        "TenonMatmul.beta has changed",
        "TenonAttention.scale has changed",
        "TenonCast.saturate is not in the list of additions",
        "TenonScan.reverse lies inside the old struct",
        "the minor has not grown",
    ]


@each_frozen
def test_a_driver_built_with_a_frozen_header_conforms_and_trains(frozen, tmp_path):
    driver = compile_driver(tmp_path / "libold.so", SDK / "template/mychip.c", include=frozen)
    assert verdicts(conformance(driver).stdout)["threads.make_handles"] == "passed"
    done = tenon("ops", SDK / "examples/train.py", TENON_DRIVER=str(driver))
    assert re.search(r"aten::addmm +staged +40 ", done.stdout)


@pytest.mark.parametrize("tables", ["shorter", "longer"])
def test_tables_of_another_length_load(altered_driver, tables):
    settings = {"TENON_DRIVER": str(altered_driver), "ALTERATION": f"{tables}_tables"}
    only = ["event.measures_time", "kernel.fill", "kernel.scan", "collective.moves_bytes.world_1"]
    done = conformance(*(f"--only={check}" for check in only), altered_driver, **settings)
    cut = "absent" if tables == "shorter" else "passed"
    assert [*verdicts(done.stdout).values()] == ["passed", cut, "passed", cut, "passed"]
    done = run_python(
        """
        import torch, torch_tenon, torch.distributed as dist
        dist.init_process_group("tenon", store=dist.HashStore(), rank=0, world_size=1)
        x = torch.full((3,), 2.0, device="tenon").cumsum(0)
        dist.all_reduce(x)
        assert x.tolist() == [2, 4, 6]
        print({row.op.partition(".")[0]: row.route for row in torch.tenon.op_stats()})
        dist.destroy_process_group()
        """,
        **settings,
    )
    assert "'aten::fill_': 'driver'" in done.stdout
    assert f"'aten::cumsum': '{'staged' if tables == 'shorter' else 'driver'}'" in done.stdout


def test_a_constant_for_integers_comes_as_an_integer(altered_driver):
    run_python(
        """
        import torch, torch_tenon
        for dtype in (torch.bool, torch.uint8, torch.int8, torch.int64):
            for value in (2.0, 2.75, 0.5, True, 100):
                ours, cpu = (torch.empty(2, dtype=dtype, device=d) for d in ("tenon", "cpu"))
                assert ours.fill_(value).tolist() == cpu.fill_(value).tolist(), (dtype, value)
        """,
        TENON_DRIVER=str(altered_driver),
        ALTERATION="fill_reads_one_field",
    )


def test_an_address_that_two_devices_share_is_refused(altered_driver):
    run_python(
        """
        import pytest, torch, torch_tenon
        first = torch.empty(2, device="tenon:0")
        with pytest.raises(RuntimeError, match="gave two allocations the address"):
            torch.empty(2, device="tenon:1")
        assert torch.tenon.memory_allocated(0) > torch.tenon.memory_allocated(1) == 0
        """,
        TENON_DRIVER=str(altered_driver),
        ALTERATION="addresses_repeat",
    )
