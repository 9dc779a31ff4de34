"""DeepSpeed on the device. The files beside this one hold the jobs and their references."""

import os
import pickletools
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.frameworks.packages import settings_for
from tests.support import DRIVERS, child_environment, once, run_python

pytestmark = once
sweep = pytest.mark.sweep

HERE = Path(__file__).parent
AS_CUDA = ("-m", "torch_tenon", "run")
# Long delays let a stream fall behind, which is when a missing wait or record_stream shows.
SLOW_SIM = {**DRIVERS["sim3"], "TENON_SIM_DELAY_US": "3000"}
NO_COMPILER = {"PATH": "/nonexistent", "CXX": "/nonexistent/c++"}
STOCK = {"DS_ACCELERATOR": "cpu"}


def python(*arguments, **settings):
    environment = child_environment(**{**settings_for("deepspeed"), **settings})
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        try:
            output, _ = child.communicate(timeout=1500)
        finally:
            # The launcher ends its ranks on this signal.
            child.send_signal(signal.SIGINT)
    assert child.returncode == 0, output[-6000:]
    return output


def launch(script, device, folder, *jobs, choice=("--num_gpus", 2), **settings):
    """With the `deepspeed` command, on this machine alone."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = shutil.which("deepspeed", path=settings_for("deepspeed")["PATH"])
    local = ("--hostfile", folder / "none", "--master_addr", "127.0.0.1", "--master_port", port)
    runner = AS_CUDA if device == "cuda" else ()
    job = (HERE / f"deepspeed_{script}.py", device, folder, *jobs)
    output = python(*runner, command, *local, *choice, *job, **settings)
    assert "finished" in output
    return output


def in_child(code, **settings):
    return run_python(code, check=False, **settings_for("deepspeed"), **settings)


def test_zero_trains_and_resumes_with_no_compiler(tmp_path):
    jobs = ("zero1", "zero2_overlap_fp16", "zero3_offload_bf16", "zero3_resume", "zero2_recompute")
    output = launch("training", "tenon", tmp_path, *jobs, **SLOW_SIM, **NO_COMPILER)
    assert "rank 1 finished among 0,1." in output


def test_zero3_is_right_as_a_cuda_script(tmp_path):
    """On its accelerator for CUDA, DeepSpeed would find no tensor there, and skip record_stream."""
    settings = {**SLOW_SIM, **NO_COMPILER, "DS_ACCELERATOR": "cuda"}
    launch("training", "cuda", tmp_path, "zero3", "init_on_device", **settings)


@pytest.mark.parametrize(
    "driver", ["sim3", *(pytest.param(each, marks=sweep) for each in ("host", "sim1", "opencl"))]
)
def test_the_optimizers_and_the_accelerator(driver):
    options = ("-q", "--tb=short", "--noconftest", HERE / "deepspeed_parts.py")
    # PoCL runs a linker of its own accord.
    settings = DRIVERS[driver] | ({} if driver == "opencl" else NO_COMPILER)
    assert " passed" in python(
        "-m", "pytest", *options, **settings, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )


@sweep
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("device", "settings"),
    [("tenon", SLOW_SIM), ("tenon", DRIVERS["host"]), ("cuda", DRIVERS["sim3"])],
    ids=["sim", "host", "cuda_script"],
)
def test_every_job(tmp_path, device, settings):
    launch("training", device, tmp_path, "all", **settings, **NO_COMPILER)


@sweep
@pytest.mark.parametrize("driver", ["sim1", "unified", "opencl"])
def test_other_drivers(tmp_path, driver):
    jobs = ("zero2_overlap_bf16", "zero3", "zero3_offload_all_fp16", "zero2_offload_resume")
    launch("training", "tenon", tmp_path, *jobs, **DRIVERS[driver])


@sweep
@pytest.mark.parametrize("job", ["pipeline", "compiled"])
def test_other_engines(tmp_path, job):
    launch("training", "tenon", tmp_path, job, **SLOW_SIM)


@sweep
@pytest.mark.parametrize(
    ("choice", "settings", "visible"),
    [
        (("--num_gpus", 1), {}, "0"),
        (("--num_gpus", 3), {}, "0,1,2"),
        (("--include", "localhost:1,3"), {"TENON_DEVICE_COUNT": "4"}, "1,3"),
        ((), {"TENON_DEVICE_COUNT": "4", "TENON_VISIBLE_DEVICES": "2,3"}, "2,3"),
    ],
)
def test_the_launcher_chooses_devices(tmp_path, choice, settings, visible):
    output = launch("training", "tenon", tmp_path, "zero3", choice=choice, **SLOW_SIM, **settings)
    assert output.count(f"finished among {visible}.") == len(visible.split(","))


@sweep
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("device", "jobs"),
    [
        ("tenon", ("2", "3", "2,fp16", "3,bf16,offload", "2,resume", "3,bf16,resume")),
        ("cuda", ("3", "2,bf16,offload")),
    ],
)
def test_the_trainer(tmp_path, device, jobs):
    python(HERE / "deepspeed_trainer.py", "cpu", tmp_path, "reference")
    launch("trainer", device, tmp_path, *jobs, **DRIVERS["sim3"], **NO_COMPILER)


def names_in(path):
    with zipfile.ZipFile(path) as archive:
        (pickled,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return {
            name for _, name, _ in pickletools.genops(archive.read(pickled)) if type(name) is str
        }


@sweep
@pytest.mark.timeout(1800)
def test_checkpoints_are_interchangeable_with_stock_deepspeeds(tmp_path):
    """Stock DeepSpeed compiles its optimizers, and runs on the CPU without Tenon."""
    built = os.environ.get("TORCH_EXTENSIONS_DIR", str(tmp_path / "built"))
    stock = {**STOCK, "TORCH_EXTENSIONS_DIR": built}
    launch("training", "tenon", tmp_path, "saves", **DRIVERS["sim3"])
    launch("training", "cuda", tmp_path, "saves", **DRIVERS["host"])
    launch("training", "cpu", tmp_path, "saves", "continues", "has_same_layout", **stock)
    launch("training", "tenon", tmp_path, "continues", **DRIVERS["sim3"])

    for path in [*tmp_path.glob("tenon/*/*.pt"), *tmp_path.glob("cuda/*/*.pt")]:
        # A storage notes where it was, as "cuda:0" does, and DeepSpeed loads it onto the CPU.
        assert {name for name in names_in(path) if "tenon" in name} <= {"tenon:0", "tenon:1"}

    for tag in ("zero2_offload", "zero3"):
        saved, out = tmp_path / "tenon", tmp_path / tag
        python(saved / "zero_to_fp32.py", saved, out, "--tag", tag, **stock)
        _, want = torch.load(saved / f"{tag}.expected")
        got = torch.load(out / "pytorch_model.bin")
        torch.testing.assert_close(got, dict(want), rtol=1e-4, atol=1e-4, check_dtype=False)


CHOICE = "from deepspeed.accelerator import get_accelerator\nprint(get_accelerator().device_name())"
START = "deepspeed.init_distributed(init_method='file://{}/store', rank=0, world_size=1, "
START += "auto_mpi_discovery=False)"


@sweep
@pytest.mark.parametrize("name", ["tenon", "cpu"])
def test_ds_accelerator_is_heeded(name):
    done = in_child(f"import torch_tenon\n{CHOICE}", DS_ACCELERATOR=name)
    assert done.stdout.split()[-1:] == [name], done.stderr


@sweep
def test_importing_deepspeed_leaves_a_late_driver_unstarted():
    code = f"{CHOICE}\nimport torch\nprint(torch.tenon.is_initialized())"
    assert in_child(code, **DRIVERS["opencl"]).stdout.split()[-2:] == ["tenon", "False"]


@pytest.mark.parametrize(
    ("imports", "settings", "message"),
    [
        ("deepspeed, torch_tenon", {}, "imported before torch_tenon"),
        pytest.param("deepspeed", {"TENON_DRIVER": "lathe"}, "lathe", marks=sweep),
        pytest.param(
            "torch_tenon, deepspeed",
            {"TENON_DISABLE_PATCHES": "deepspeed"},
            "patch 'deepspeed' is disabled",
            marks=sweep,
        ),
    ],
)
def test_a_job_that_cannot_have_the_device_stops(tmp_path, imports, settings, message):
    done = in_child(f"import {imports}\n{START.format(tmp_path)}", **settings)
    assert message in done.stderr.splitlines()[-1]


@sweep
def test_so_does_a_fused_optimizer_that_would_be_built_for_the_cpu():
    code = "import deepspeed, torch, torch_tenon\ndeepspeed.ops.adam.FusedAdam([torch.ones(1)])"
    assert "imported before torch_tenon" in in_child(code).stderr.splitlines()[-1]


@sweep
def test_a_deepspeed_that_needs_more_of_an_accelerator_is_refused(tmp_path):
    package = tmp_path / "deepspeed/accelerator"
    package.mkdir(parents=True)
    (package / "abstract_accelerator.py").write_text(
        "import abc\nclass DeepSpeedAccelerator(abc.ABC):\n"
        "    @abc.abstractmethod\n    def novelty(self): ...\n"
    )
    (package / "real_accelerator.py").write_text(
        "ds_accelerator = None\ndef get_accelerator(): ..."
    )
    code = f"""
        import sys, torch_tenon
        sys.path.insert(0, "{tmp_path}")
        from deepspeed.accelerator.real_accelerator import get_accelerator
        get_accelerator()
        """
    last = run_python(code, check=False).stderr.splitlines()[-1]
    assert "does not fit this version of DeepSpeed" in last
    assert "novelty" in last


@sweep
@pytest.mark.parametrize(
    ("settings", "ending"),
    [(STOCK, "cpu"), ({"ACCELERATE_TORCH_DEVICE": "cpu"}, "chosen cpu, but DeepSpeed tenon")],
)
def test_accelerate_and_deepspeed_agree_on_the_device(settings, ending):
    code = """
        import torch_tenon
        from accelerate import Accelerator, DeepSpeedPlugin
        try:
            print(Accelerator(deepspeed_plugin=DeepSpeedPlugin()).device)
        except RuntimeError as error:
            print(str(error).partition(".")[0])
        """
    done = in_child(code, **settings)
    assert done.stdout.endswith(f"{ending}\n"), done.stdout + done.stderr
