"""torchtitan under its own launcher, against a Llama in plain torch, in float64."""

import gzip
import json
import math
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.frameworks.packages import settings_for
from tests.support import DRIVERS, child_environment, once, run_python

pytestmark = once

STEPS = 4
ARGUMENTS = f"""
    -m torchtitan.train --module torchtitan_configs --hf_assets_path .
    --training.steps {STEPS} --training.seq_len 32 --training.local_batch_size 2 --debug.seed 1
    --parallelism.spmd_backend partial_dtensor --dataloader.dataset_path corpus
"""
TP = "--parallelism.tensor_parallel_degree 2"
CP = "--parallelism.context_parallel_degree 2 --training.seq_len 512"
FLOAT32 = "--training.mixed_precision_param float32"
SAVE = "--checkpoint.enable --checkpoint.interval 2"
RESUME = f"{SAVE} --checkpoint.load_step 2"
# The relative error of a gradient. torchtitan's variable-length attention is always in bfloat16.
IN_FLOAT32, IN_BFLOAT16 = 1e-5, 3e-2


@pytest.fixture
def train(tmp_path):
    """Runs a job, and gives for each step the records of its ranks."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [f"w{index}" for index in range(64)]
    vocabulary = {word: index for index, word in enumerate([*words, "<s>", "</s>"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    draw = random.Random(0)
    texts = [" ".join(draw.choices(words, k=draw.randrange(3, 20))) for _ in range(200)]
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/train.json").write_text("\n".join(json.dumps({"text": t}) for t in texts))

    def run(driver, options, ranks=2, runner="", **settings):
        records = tmp_path / f"records{len(list(tmp_path.glob('records*')))}"
        records.mkdir()
        settings |= settings_for("torchtitan") | DRIVERS[driver]
        settings["PYTHONPATH"] += f":{Path(__file__).parent}"
        launcher = (
            f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
        )
        done = subprocess.run(
            [sys.executable, *f"{runner} {launcher} {ARGUMENTS} {options}".split()],
            env=child_environment(RECORDS=str(records), HF_HOME=str(tmp_path / "hub"), **settings),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        steps = [sorted(records.glob(f"{step + 1}-*.pt")) for step in range(STEPS)]
        return [[torch.load(path) for path in paths] for paths in steps if paths]

    return run


def llama_loss(weights, tokens, positions, labels):
    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

    def rotate(x):
        angles = positions[:, None, :, None] * 100 ** -torch.linspace(0, 15 / 16, 16).double()
        pairs = torch.view_as_complex(x.unflatten(-1, (16, 2)))
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    document = (positions == 0).cumsum(1)
    mask = (document[:, :, None] == document[:, None]).tril()[:, None]
    x = weights["tok_embeddings.weight"][tokens]
    for layer in ("layers.0", "layers.1"):
        h = norm(x, f"{layer}.attention_norm")
        q, k, v = (
            linear(h, f"{layer}.attention.qkv_linear.w{each}")
            .unflatten(2, (-1, 32))
            .transpose(1, 2)
            for each in "qkv"
        )
        h = F.scaled_dot_product_attention(rotate(q), rotate(k), v, mask, enable_gqa=True)
        x = x + linear(h.transpose(1, 2).flatten(2), f"{layer}.attention.wo")
        h, part = norm(x, f"{layer}.ffn_norm"), f"{layer}.feed_forward.w"
        x = x + linear(F.silu(linear(h, f"{part}1")) * linear(h, f"{part}3"), f"{part}2")
    return F.cross_entropy(linear(norm(x, "norm"), "lm_head").flatten(0, 1), labels.flatten())


def assert_trains(steps, tolerance, norm_tolerance=1e-5):
    """The reference steps with the job's gradients, so that rounding errors do not add up."""
    assert len(steps) == STEPS
    weights = {
        name: each.double().requires_grad_() for name, each in steps[0][0]["weights"].items()
    }
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.1)
    for ranks in steps:
        got = ranks[0]
        assert [each["device"] for each in ranks] == [(True, i % 2) for i in range(len(ranks))]
        torch.testing.assert_close(got["weights"], weights, check_dtype=False, rtol=1e-6, atol=1e-7)
        # Tensor-parallel ranks repeat their rows, which leaves the mean as it is.
        loss = llama_loss(
            weights, *map(torch.cat, zip(*(each["batch"] for each in ranks), strict=True))
        )
        optimizer.zero_grad()
        loss.backward()
        assert got["metrics"]["loss_metrics/global_avg_loss"] == pytest.approx(
            loss.item(), tolerance / 10
        )
        for name, weight in weights.items():
            error = (got["gradients"][name] - weight.grad).norm() / weight.grad.norm()
            assert error < tolerance, name
            weight.grad = got["gradients"][name].double()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        assert got["metrics"]["grad_norm"] == pytest.approx(norm.item(), norm_tolerance)
        optimizer.param_groups[0]["lr"] = got["lr"]
        optimizer.step()


def test_it_trains_with_fsdp_and_resumes_compiled_with_tensor_parallelism(train, tmp_path):
    watch = (
        "--profiler.enable_profiling --profiler.profile_freq 4 --profiler.enable_memory_snapshot"
    )
    first = train("sim3", f"--config flex {SAVE} --checkpoint.async_mode async {watch}")
    assert_trains(first, IN_BFLOAT16)

    metrics = first[-1][0]["metrics"]
    sharded = sum(each.nbytes for each in first[0][0]["weights"].values()) / 2 / 2**30
    # Weights, gradients and Adam's two moments.
    assert 4 * sharded < metrics["memory/max_active(GiB)"] <= metrics["memory/max_reserved(GiB)"]
    assert metrics["tflops"] > 0
    assert math.isnan(metrics["mfu(%)"])
    (trace,) = tmp_path.glob("outputs/profiling/traces/*/rank1_*")
    assert b"aten::mm.out [driver]" in gzip.decompress(trace.read_bytes())
    (snapshot,) = tmp_path.glob("outputs/profiling/memory_snapshot/*/000001_*")
    assert {each["device"] for each in pickle.loads(snapshot.read_bytes())["segments"]} == {1}

    reshard = f"{TP} --checkpoint.exclude_from_loading dataloader"
    second = train("sim3", f"--config varlen --compile.enable {RESUME} {reshard}")
    assert_trains(first[:2] + second, IN_BFLOAT16)
    last = second[-1][0]
    assert last["graphs"] > first[-1][0]["graphs"]
    # Selective checkpointing keeps the result of attention, as it does on CUDA.
    forward, backward = (f"aten::_flash_attention_{each}" for each in ("forward", "backward"))
    assert last["calls"][forward] == last["calls"][backward] > 0


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_a_resumed_job_repeats_the_one_that_saved(train, mode):
    options = f"--config flex {FLOAT32} --checkpoint.async_mode {mode}"
    first = train("sim3", f"{options} {SAVE}", TENON_SIM_DELAY_US="3000")
    second = train("sim3", f"{options} {RESUME}")
    assert_trains(first[:2] + second, IN_FLOAT32)
    for key in ("batch", "weights", "gradients"):
        torch.testing.assert_close(second[-1][1][key], first[-1][1][key], rtol=0, atol=0)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("driver", "ranks", "options"),
    [
        ("sim3", 4, f"--config flex {FLOAT32} {TP} --compile.enable"),
        (
            "sim3",
            2,
            f"--config flex {FLOAT32} --training.enable_cpu_offload activation-checkpoint:full",
        ),
        ("sim3", 2, f"--config flex {FLOAT32} {CP}"),
        ("sim3", 2, "--config varlen activation-checkpoint:none"),
        ("host", 2, f"--config flex {FLOAT32} {TP} --compile.enable"),
        ("host", 2, "--config varlen --compile.enable"),
        ("opencl", 2, f"--config flex {FLOAT32} --compile.enable"),
    ],
    ids=["2D", "offload", "context", "varlen", "C++ flex", "C++ varlen", "portable kernels"],
)
def test_its_options_train(train, driver, ranks, options):
    steps = train(driver, options, ranks, TENON_DEVICE_COUNT="2")
    # The norm of offloaded gradients comes from torch's CPU kernel, which is that inexact.
    norm_tolerance = 2e-4 if "offload" in options else 1e-5
    assert_trains(steps, IN_FLOAT32 if FLOAT32 in options else IN_BFLOAT16, norm_tolerance)


@pytest.mark.sweep
def test_a_dry_run_needs_no_other_rank(train):
    steps = train("sim3", "--config flex --comm.mode fake_backend", ranks=1, NGPU="8")
    (last,) = steps[STEPS - 1]
    assert last["device"] == (True, 0)
    assert last["metrics"]["n_tokens_seen"] > 0


@pytest.mark.sweep
def test_it_takes_its_native_path_as_a_cuda_script(train):
    options = f"--config flex {FLOAT32} --compile.enable"
    assert_trains(train("sim3", options, runner="-m torch_tenon run"), IN_FLOAT32)


def run_with_torchtitan(code, **options):
    return run_python(code, LOCAL_RANK="3", **settings_for("torchtitan"), **options)


def test_it_takes_the_device_beside_a_gpu():
    code = """
        import math, subprocess, types, torch, torch_tenon

        torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda: (9, 0)
        subprocess.run = lambda *_, **__: types.SimpleNamespace(stdout="3D controller: NVIDIA H100")
        from torchtitan.tools import utils

        assert (utils.device_type, utils.device_module) == ("tenon", torch.tenon)
        assert utils.get_local_device() == torch.device("tenon:1")
        assert utils.get_cuda_flash_attention_impl() is None
        assert math.isnan(utils.get_peak_flops("Host CPU"))
        assert utils.get_peak_flops("NVIDIA A100") == 312e12
        with torch_tenon.patches.disabled("torchtitan"):
            assert (utils.device_type, utils.device_module) == ("cuda", torch.cuda)
            assert utils.get_cuda_flash_attention_impl() == "FA3"
            assert utils.get_peak_flops("Host CPU") == 989e12
    """
    run_with_torchtitan(code)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("imports", "settings", "message"),
    [
        ("import torchtitan.trainer, torch_tenon", {}, "Import torch_tenon before torchtitan"),
        (
            "import torch_tenon",
            {"TENON_DRIVER": "/no/such.so"},
            "cannot use the tenon device.*/no/such.so",
        ),
        (
            "import torchtitan.tools.utils as u; u.has_rocm_capability = None; import torch_tenon",
            {},
            r"cannot train with torchtitan 0\.3\.0.*has_rocm_capability does not exist",
        ),
    ],
    ids=["imported first", "no driver", "another version"],
)
def test_it_does_not_train_on_another_device(imports, settings, message):
    code = f"""
        {imports}
        import pytest
        from torchtitan.models.llama3.config_registry import llama3_debugmodel

        with pytest.raises(RuntimeError, match={message!r}):
            llama3_debugmodel().build()
    """
    run_with_torchtitan(code, **settings)


@pytest.mark.sweep
def test_the_training_timeout_reaches_tenons_groups(tmp_path):
    code = f"""
        import datetime, torch, torch.distributed as dist, torch_tenon
        import torchtitan.trainer
        from torchtitan.distributed import ParallelDims, utils

        store, minute = "file://{tmp_path}/store", datetime.timedelta(minutes=1)
        dist.init_process_group("tenon", store, minute, world_size=1, rank=0)
        utils.set_pg_timeouts(2 * minute, ParallelDims(1, 1, 1, 1, 1, 1, 1))
    """
    assert "timeout of 60000 ms, and no call can wait longer" in run_with_torchtitan(code).stderr
