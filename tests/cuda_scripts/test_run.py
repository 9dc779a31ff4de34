"""`python -m torch_tenon run`, and the examples of docs/cuda-scripts.md."""

import json

import pytest
import torch

from tests.cuda_scripts import ddp_amp
from tests.docs import blocks, run_command
from tests.support import DRIVERS, once

pytestmark = once

PAGE = "cuda-scripts.md"
TORCHRUN = "torchrun --standalone --nproc-per-node 2 -m torch_tenon run"
LAUNCHER = (
    "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
)


def train_on_cpu():
    model, optimizer, inputs, targets = ddp_amp.make_problem()
    losses = []
    for x, y in zip(inputs.split(16), targets.split(16), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, model[0].weight.tolist()


@pytest.mark.parametrize(
    ("launch", "driver"),
    [
        (TORCHRUN, "host"),
        (TORCHRUN, "sim3"),
        pytest.param(TORCHRUN, "sim1", marks=pytest.mark.sweep),
        ("python -m torch_tenon run", "host"),
        (f"python -m torch_tenon run -m {LAUNCHER}", "host"),
    ],
    ids=["torchrun-host", "torchrun-sim3", "torchrun-sim1", "spawn-host", "launcher-host"],
)
def test_a_ddp_and_amp_script_for_cuda_trains_as_the_cpu_does(tmp_path, launch, driver):
    done = run_command(f"{launch} {ddp_amp.__file__} {tmp_path}/store", tmp_path, **DRIVERS[driver])
    report, (losses, weight) = json.loads(done.stdout), train_on_cpu()
    assert report["backend"] == "nccl"
    assert report["losses"] == pytest.approx(losses, rel=1e-2)
    assert losses[-1] < losses[0] / 5
    first, second = report["ranks"]
    assert first[:3] == ["cuda:0", "torch.float16", 256.0]
    assert second == ["cuda:1", *first[1:]]
    torch.testing.assert_close(first[3], weight, atol=2e-3, rtol=0)


def test_the_pages_examples(tmp_path):
    script, notebook, questions = blocks(PAGE, "python")
    (tmp_path / "train.py").write_text(script)
    alone, together = (run_command(line, tmp_path) for line in blocks(PAGE, "sh")[0].splitlines())
    assert alone.stdout == "cuda:0 torch.bfloat16\n"
    assert all(word in together.stdout for word in ("cuda:0", "cuda:1", "torch.bfloat16"))
    exec(notebook, {})
    (tmp_path / "ask.py").write_text(questions)
    printed = run_command("python -m torch_tenon run ask.py", tmp_path).stdout
    assert questions.endswith(f"  # {printed}")


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
)
def test_a_script_may_compile(tmp_path, backend):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        f"@torch.compile(backend='{backend}')\n"
        "def f(x):\n"
        "    x = x.cuda()\n"
        "    with torch.autocast('cuda', torch.bfloat16, enabled=x.device.type == 'cuda'):\n"
        "        x = (x @ torch.full((2, 2), 3.0, device='cuda')).relu()\n"
        "        torch._dynamo.graph_break()\n"
        "        return x @ torch.eye(2, device=str(x.device)) if x.is_cuda else x.float()\n"
        "print(f(torch.ones(2)))"
    )
    done = run_command("python -m torch_tenon run script.py", tmp_path)
    assert done.stdout == "tensor([6., 6.], device='tenon:0', dtype=torch.bfloat16)\n"


def test_a_script_finds_itself_and_its_neighbours_and_covers_its_children(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "outsider.py").touch()
    (tmp_path / "folder/child.py").write_text("import torch\nprint(torch.ones(1).cuda())")
    (tmp_path / "folder/script.py").write_text(
        "import importlib.util, os, subprocess, sys\n"
        "print([bool(importlib.util.find_spec(n)) for n in ('child', 'outsider')], flush=True)\n"
        "os.chdir('/')\n"
        "subprocess.run([sys.executable, __file__.replace('script.py', 'child.py')])"
    )
    done = run_command("python -m torch_tenon run folder/script.py", tmp_path, TENON_DRIVER="")
    assert done.stdout == "[True, False]\ntensor([1.], device='tenon:0')\n"


def test_a_script_may_choose_its_devices(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, torch\nos.environ['TENON_VISIBLE_DEVICES'] = '1'\n"
        "print(torch.cuda.device_count(), torch.cuda.get_device_name()[-1])"
    )
    done = run_command("python -m torch_tenon run script.py", tmp_path, TENON_DRIVER="sim")
    assert (done.stdout, done.stderr) == ("1 1\n", "")


def test_a_module_gets_its_arguments_and_gives_its_exit_status(tmp_path):
    (tmp_path / "tool.py").write_text(
        "import sys, torch\nprint(__name__, sys.argv[1:], torch.cuda.device_count())\nsys.exit(3)"
    )
    done = run_command("python -m torch_tenon run -m tool -m --help", tmp_path, check=False)
    assert (done.returncode, done.stdout) == (3, "__main__ ['-m', '--help'] 2\n")


@pytest.mark.parametrize(
    ("program", "counted"),
    [("tool.py", True), ("--cuda -m tool", True), ("--no-cuda tool.py", False)],
)
def test_ops_takes_a_cuda_script(tmp_path, program, counted):
    (tmp_path / "tool.py").write_text(
        "import torch\ntorch.ones(2, device='cuda' if torch.cuda.is_available() else 'cpu').sin()"
    )
    printed = run_command(f"python -m torch_tenon ops {program}", tmp_path).stdout
    assert ("aten::sin" in printed, "add --cuda" in printed) == (counted, not counted)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ("absent.py", {}, "there is no script absent.py"),
        ("-m absent.part", {}, "there is no module absent.part"),
        (ddp_amp.__file__, {"TENON_DRIVER": "hots"}, "TENON_DRIVER='hots' names no driver"),
    ],
    ids=["script", "module", "driver"],
)
def test_what_keeps_it_from_starting_is_named(tmp_path, arguments, settings, message):
    done = run_command(f"python -m torch_tenon run {arguments}", tmp_path, check=False, **settings)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
