"""Each way of failing to load names its cause and its cure."""

import gc
import json
import re
import sys

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from tests.support import once, run_python
from torch_tenon._drivers import driver_names
from torch_tenon.distributed import ProcessGroupTenon

# The children are forked once torch is in, which saves importing it for each driver.
FIRST_USES = """
    import json, os, torch, torch.distributed as dist

    for driver in json.loads(os.environ["DRIVERS"]):
        if os.fork() != 0:
            assert os.wait()[1] == 0
            continue
        os.environ["TENON_DRIVER"] = driver
        import torch_tenon

        assert not torch.tenon.is_available() and torch.tenon.device_count() == 0
        assert torch.ones(2).sum() == 2
        messages = []
        for use in [
            lambda: torch.ones(2, device="tenon"),
            lambda: torch.ones(2).to("tenon:0"),
            lambda: torch.nn.Linear(1, 1).tenon(),
            lambda: torch.tenon.set_device(0),
            torch.tenon.Stream,
            torch.tenon.synchronize,
            lambda: dist.init_process_group("tenon", store=dist.HashStore(), rank=0, world_size=1),
        ]:
            try:
                use()
                messages.append("no error")
            except RuntimeError as error:
                messages.append(str(error))
        print(json.dumps(messages), flush=True)
        os._exit(0)
"""


def driver_with(fields):
    return f"""
        static const TenonDriver driver = {{.size = sizeof(TenonDriver), {fields}}};
        const TenonDriver* tenon_driver(void) {{ return &driver; }}
    """


@once
def test_an_unusable_driver_survives_the_import_and_first_use_says_why(build_library, tmp_path):
    runtime = build_library("vendor_runtime", "int vendor(void) { return 0; }")
    needy = build_library(
        "needy",
        "int vendor(void); const TenonDriver* tenon_driver(void) { vendor(); return 0; }",
        f"-L{tmp_path}",
        "-lvendor_runtime",
    )
    runtime.unlink()
    (tmp_path / "notes.so").write_text("not a library\n" * 10)
    has_cuda = "cuda" in driver_names()  # As a wheel may.
    choices = f"Set it to one of {'cuda, ' * has_cuda}host, opencl"
    expected = {
        tmp_path / "absent.so": f"there is no file .*absent.so. {choices}, sim",
        "hots": f"'hots' names no driver of this build.*left out. {choices}",
        tmp_path / "notes.so": "notes.so.*invalid ELF header.*shared library for this machine",
        build_library("other", "int other;"): "libother.so.*not a Tenon driver.*Set TENON_DRIVER",
        build_library("future", driver_with(".abi_major = 2")): "ABI major 2.*major 1. Rebuild",
        needy: "libvendor_runtime.so: cannot open.*LD_LIBRARY_PATH",
        build_library("hollow", driver_with('.abi_major = 1, .name = "x"')): "lacks.*runtime.start",
    }
    if not has_cuda:
        expected["cuda"] = "has no CUDA driver.*no CUDA toolkit at build time. Install the toolkit"
    done = run_python(FIRST_USES, DRIVERS=json.dumps([str(driver) for driver in expected]))
    assert done.stderr == ""
    for pattern, line in zip(expected.values(), done.stdout.splitlines(), strict=True):
        for message in json.loads(line):
            assert re.fullmatch(f"The tenon device is not available: .*{pattern}.*", message)


@once
@pytest.mark.parametrize("built_for", ["2.4.0", "this minor"])
def test_another_torch_gets_a_plain_message(alter_package, build_library, built_for):
    # An extension that ends the process as soon as it is loaded.
    source = "__attribute__((constructor)) static void load(void) { __builtin_abort(); }"
    if built_for == "this minor":
        built_for = ".".join([*torch.__version__.split(".")[:2], "99"])
        # One that needs a symbol which this torch lacks.
        source = "extern int gone; int* use = &gone;"
    site = alter_package({"_build.py": f"TORCH_VERSION = {built_for!r}", "_C.so": ""})
    build_library("C", source).rename(f"{site}/torch_tenon/_C.so")
    done = run_python("import torch_tenon", check=False, PYTHONPATH=site)
    assert done.stderr.splitlines()[-1] == (
        f"ImportError: torch_tenon was built for torch {built_for}, but torch {torch.__version__} "
        "is installed. Install that version of torch, or build torch_tenon again."
    )
    assert "undefined symbol" not in done.stderr


@pytest.mark.parametrize(
    "construct",
    [
        lambda: torch.tenon.Stream(99),
        lambda: torch.tenon.Stream(priority="high"),
        lambda: torch.tenon.Stream(stream_id=1, nonsense=2),
        lambda: torch.tenon.Event(interprocess=True),
        lambda: torch.tenon.Event(enable_timing="yes"),
        lambda: torch.tenon.device("cpu"),
        lambda: torch.Generator("tenon:99"),
        lambda: torch.UntypedStorage(8, device="tenon:99"),
        lambda: torch.tenon.amp.GradScaler(growth_factor=0.5),
        lambda: ShardedGradScaler(backoff_factor=2.0),
        lambda: ProcessGroupTenon("no rank"),
    ],
)
def test_a_failed_constructor_raises_nothing_more(construct, monkeypatch):
    later = []
    monkeypatch.setattr(sys, "unraisablehook", later.append)
    with pytest.raises((RuntimeError, TypeError, ValueError, AssertionError)):
        construct()
    gc.collect(1)
    assert later == []
