"""The graphs that the CUDA driver gives cuDNN: how many there are, and that cuDNN has engines."""

import shutil
import subprocess

import pytest

from tests.cuda.builds import BUILT, EMULATED, needs_toolkit
from tests.cuda.test_nvrtc import settings  # noqa: F401
from tests.docs import ROOT
from tests.inner_run import run_pytest
from tests.support import child_environment, once, run_python

pytestmark = [once, needs_toolkit]

PLANNER = BUILT / "tests/cuda/deviceless/dnn_planner"
needs_cudnn = pytest.mark.skipif(not PLANNER.exists(), reason="needs cuDNN")

PRELUDE = """
import os, torch, torch_tenon
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

def ones(*shape, grad=False):
    return torch.ones(shape, dtype=torch.bfloat16).to("tenon").requires_grad_(grad)
"""


def emulate(code, **more):
    return run_python(PRELUDE + code, TENON_DRIVER=str(EMULATED), **more)


def plan(capability, graphs, planner=PLANNER):
    command = [planner, capability, graphs]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


def assert_all_are_planned(graphs, least):
    for capability in ("80", "90"):
        done = plan(capability, graphs)
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.count(": planned") >= least


def test_new_lengths_reuse_a_few_plans(tmp_path):
    code = """
F.conv2d(ones(1, 1, 1, 1), ones(1, 1, 1, 1))
graphs = os.environ["EMULATED_DNN_GRAPHS"]
each = seen = os.path.getsize(graphs)
def report():
    global seen
    print((os.path.getsize(graphs) - seen) // each)
    seen = os.path.getsize(graphs)

for masked in (False, True):
    for keys in range(2, 401):
        cache, mask = ones(2, 2, keys, 8), ones(2, 1, 1, keys) if masked else None
        F.scaled_dot_product_attention(ones(2, 4, 1, 8), cache, cache, mask, enable_gqa=True)
    report()
for length in range(97, 250, 7):
    x = ones(2, length, 2, 8, grad=True).transpose(1, 2)
    out = F.scaled_dot_product_attention(x, x, x, ones(2, 1, length, length))
    out.backward(out)
report()
for first in range(130, 250, 9):
    starts = torch.tensor([0, first, first + 9, 300], dtype=torch.int32).to("tenon")
    x = ones(300 + first, 2, 8)
    varlen_attn(x, x, x, starts, starts, 256, 256)
report()
"""
    done = emulate(code, EMULATED_DNN_GRAPHS=str(tmp_path / "graphs"), EMULATED_DNN_IDLE="1")
    # Decoding has one for each of 128, 256, 384 and 512 keys. Training has two directions.
    assert done.stdout.split() == ["4", "4", "4", "1"]


@pytest.mark.parametrize(
    ("refused", "counted"),
    [
        ("2", ["aten::convolution_backward"]),
        pytest.param(
            "all", ["aten::convolution", "aten::convolution_backward"], marks=pytest.mark.sweep
        ),
    ],
)
def test_what_cudnn_refuses_is_warned_of_once_and_counted(refused, counted):
    """Kind 2 is the weight's gradient, which is planned after the input's."""
    code = """
for size in (3, 4):
    x, w = ones(1, 1, size, size, grad=True), ones(1, 1, 1, 1, grad=True)
    y = F.conv2d(x, w)
    y.backward(y)
    assert x.grad.cpu().eq(1).all() and w.grad.item() == size * size
print(sorted(row.op for row in torch.tenon.op_stats() if row.portable and "conv" in row.op))
"""
    done = emulate(code, EMULATED_DNN_REFUSES=refused)
    assert done.stdout.strip() == str(counted)
    assert done.stderr.count("cuDNN does not take") == 1


def test_cudnns_own_setting_makes_convolutions_deterministic_and_nothing_else():
    code = """
for wanted in (True, False):
    torch.backends.cudnn.deterministic = wanted
    torch.tenon.reset_op_stats()
    x, w = ones(1, 1, 8, 8, grad=True), ones(1, 1, 1, 1, grad=True)
    y = F.conv_transpose2d(F.conv2d(x, w), w)
    y.backward(y)
    if wanted:
        F.scaled_dot_product_attention(x, x, x)
    rows = torch.tenon.op_stats()
    print(*(any(row.portable for row in rows if name in row.op) for name in ("conv", "attention")))
"""
    done = emulate(code, EMULATED_DNN_REFUSES="varying")
    assert done.stdout.splitlines() == ["False True", "True False"]


@needs_cudnn
def test_a_missing_cudnn_is_named(tmp_path):
    for each in (PLANNER, PLANNER.with_name("libcuda.so.1")):
        shutil.copy(each, tmp_path)
    (tmp_path / "libcudnn.so.9").touch()
    done = plan("90", tmp_path / "graphs", tmp_path / PLANNER.name)
    assert done.returncode == 2
    assert "there is no cuDNN" in done.stderr
    assert "pip install nvidia-cudnn" in done.stderr


@needs_cudnn
def test_the_real_cudnn_and_nvrtc_take_a_call_with_every_kind_of_tensor(tmp_path, settings):  # noqa: F811
    code = """
q, k = ones(2, 70, 2, 8, grad=True), ones(2, 90, 2, 8)
out = torch.ops.aten._flash_attention_forward(q, k, k, None, None, 70, 90, 0.5, True, False)[0]
out.backward(out)
out = F.conv2d(ones(1, 8, 4, 4, grad=True), ones(8, 8, 3, 3, grad=True), ones(8))
out.backward(out)
"""
    run_python(PRELUDE + code, EMULATED_DNN_GRAPHS=str(tmp_path / "graphs"), **settings)
    assert_all_are_planned(tmp_path / "graphs", least=5)


def run_the_device_tests(marks, *chosen, **more):
    environment = child_environment(TENON_DRIVER=str(EMULATED), **more)
    run = run_pytest(
        "tests/cuda/test_device_dnn.py", "-m", marks, *chosen, folder=ROOT, environment=environment
    )
    run.require_success()
    run.require_only_skips([])


def test_the_tests_for_a_gpu_pass_on_the_emulation():
    run_the_device_tests("not sweep")


@pytest.mark.sweep
def test_the_groups_of_a_real_gpu_find_the_levels_of_a_mask():
    chosen = "padded_batch or far_from_zero or decoding"
    run_the_device_tests("not sweep", "-k", chosen, EMULATED_BLOCK="256")


@needs_cudnn
@pytest.mark.sweep
@pytest.mark.timeout(1200)
def test_the_real_cudnn_plans_every_graph_of_the_tests_for_a_gpu(tmp_path):
    run_the_device_tests("sweep or not sweep", EMULATED_DNN_GRAPHS=str(tmp_path / "graphs"))
    assert_all_are_planned(tmp_path / "graphs", least=100)
