"""Accelerator with a loop of one's own, and the errors that keep ranks from training apart."""

import os

import pytest
import torch

from tests.docs import run_command
from tests.hugging_face.models import as_rank, forget_state
from tests.ranks import Ranks
from tests.support import once, run_python
from torch_tenon import patches

pytestmark = once


def prepared(*arguments, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(*arguments, **options)
    torch.manual_seed(accelerator.process_index)
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


def step(accelerator, model, optimizer, factor=1.0):
    loss = model(torch.randn(8, 4, device=accelerator.device)).square().mean()
    accelerator.backward(loss * factor)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def save_and_replay(folder):
    accelerator, *rest = prepared(mixed_precision="bf16")
    step(accelerator, *rest)
    accelerator.save_state(folder)
    first = [step(accelerator, *rest) for _ in range(2)]
    accelerator.load_state(folder)
    return str(accelerator.device), first, [step(accelerator, *rest) for _ in range(2)]


def test_load_state_repeats_the_draws_of_each_rank(on_two_ranks, tmp_path):
    alone = save_and_replay(tmp_path / "alone")
    together = on_two_ranks("sim3", save_and_replay, tmp_path / "together")
    assert [device for device, _, _ in (alone, *together)] == ["tenon:0", "tenon:0", "tenon:1"]
    assert all(first == again for _, first, again in (alone, *together))
    assert together[0][1] != together[1][1]


def overflow_on_rank_one(fsdp_version):
    from accelerate import FullyShardedDataParallelPlugin, GradScalerKwargs

    # The optimizer is made first, so FSDP1 has to keep its parameters.
    options = {"fsdp_version": fsdp_version, "use_orig_params": fsdp_version == 1 or None}
    plugin = fsdp_version and FullyShardedDataParallelPlugin(**options)
    handlers = [GradScalerKwargs(init_scale=8.0)]
    accelerator, *rest = prepared(
        mixed_precision="fp16", fsdp_plugin=plugin, kwargs_handlers=handlers
    )
    outcomes = []
    for factor in (1.0, 1e30 if accelerator.process_index else 1.0, 1.0):
        step(accelerator, *rest, factor)
        outcomes.append((accelerator.optimizer_step_was_skipped, accelerator.scaler.get_scale()))
    return outcomes


@pytest.mark.parametrize("fsdp_version", [None, 1, 2])
def test_an_overflow_on_one_rank_skips_the_step_on_both(on_two_ranks, fsdp_version):
    outcomes = on_two_ranks("host", overflow_on_rank_one, fsdp_version)
    assert outcomes == [[(False, 8.0), (True, 4.0), (False, 4.0)]] * 2


def test_the_cpu_can_still_be_chosen():
    accelerator, model, _ = prepared(cpu=True)
    assert accelerator.device.type == model[0].weight.device.type == "cpu"
    forget_state()
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    assert prepared()[0].device.type == "cpu"


def train_on_cpu_ranks():
    accelerator, model, optimizer = prepared(cpu=True)
    step(accelerator, model, optimizer)
    accelerator.wait_for_everyone()
    return str(accelerator.device), model.module[0].weight.tolist()


def test_ranks_can_still_choose_the_cpu_and_gloo():
    with Ranks(2, "host", backend="gloo") as pool:
        first, second = pool.run(as_rank, train_on_cpu_ranks)
    assert first == second
    assert first[0].startswith("cpu")


def ask_for_a_backend(name, as_cuda):
    from accelerate import PartialState

    if as_cuda:
        patches.apply("cuda_scripts")
    try:
        device = PartialState(backend=name).device
        return torch.empty(0, device=device).is_tenon, device.index
    except ValueError as error:
        return str(error)
    finally:
        patches.revert("cuda_scripts")


def test_another_backend_is_refused_but_a_cuda_script_may_ask_for_nccl(on_two_ranks):
    assert "please use tenon" in on_two_ranks("host", ask_for_a_backend, "gloo", False)[0]
    assert on_two_ranks("host", ask_for_a_backend, "nccl", True) == [(True, 0), (True, 1)]


def test_a_batch_that_does_not_fit_is_halved():
    from accelerate import find_executable_batch_size

    total = torch.tenon.get_device_properties().total_memory

    @find_executable_batch_size(starting_batch_size=2)
    def attempt(size):
        torch.empty(4 * total * (size - 1) + 2**24, dtype=torch.uint8, device="tenon")
        return size

    assert attempt() == 1


def test_freeing_memory_empties_the_devices_cache():
    accelerator = prepared()[0]
    torch.empty(2**26, dtype=torch.uint8, device="tenon")
    reserved = torch.tenon.memory_reserved()
    accelerator.free_memory()
    assert torch.tenon.memory_reserved() <= reserved - 2**26


def errors_of_a_rank_that_would_train_alone():
    errors = []
    with patches.disabled("accelerate"), pytest.raises(RuntimeError) as error:
        prepared()
    errors.append(str(error.value))
    forget_state()
    del os.environ["LOCAL_RANK"]
    with pytest.raises(RuntimeError) as error:
        prepared()
    return [*errors, str(error.value)]


def test_ranks_that_accelerate_does_not_count_raise(on_two_ranks):
    for errors in on_two_ranks("host", errors_of_a_rank_that_would_train_alone):
        assert all("has 2 ranks, but Accelerate counts one process" in text for text in errors)


@pytest.mark.parametrize("name", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_ranks_of_mpi_raise(name, monkeypatch):
    monkeypatch.setenv(name, "2")
    with pytest.raises(RuntimeError, match="has 2 ranks, but Accelerate counts one process"):
        prepared()


def test_a_version_that_the_patch_does_not_fit_raises_and_leaves_the_cpu_usable():
    code = """
        import accelerate

        accelerate.__version__ = "9.0"
        accelerate.PartialState._choose_backend = accelerate.PartialState._prepare_backend
        accelerate.PartialState._prepare_backend = lambda self, on_cpu, *rest: (
            self._choose_backend(on_cpu, *rest)
        )
        import torch_tenon

        print(accelerate.Accelerator(cpu=True).device)
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.Accelerator()
    """
    done = run_python(code, check=False)
    assert done.stdout == "cpu\n"
    assert "cannot train with accelerate 9.0" in (error := done.stderr.splitlines()[-1])
    assert "_prepare_backend takes (self, on_cpu, rest)" in error


def test_an_unusable_driver_warns_one_process_and_stops_a_rank():
    code = """
        import os, torch_tenon, accelerate

        print(accelerate.Accelerator().device)
        accelerate.state.AcceleratorState._reset_state(True)
        os.environ["LOCAL_RANK"] = "0"
        accelerate.Accelerator()
    """
    done = run_python(code, check=False, TENON_DRIVER="hots")
    assert done.stdout == "cpu\n"
    assert "will not use the tenon device: TENON_DRIVER='hots'" in done.stderr
    assert "TENON_DRIVER='hots' names no driver" in done.stderr.splitlines()[-1]


@pytest.mark.sweep
def test_accelerate_launch(tmp_path):
    (tmp_path / "script.py").write_text(
        "import accelerate, torch\n"
        "accelerator = accelerate.Accelerator()\n"
        "model = accelerator.prepare(torch.nn.Linear(1, 1, bias=False))\n"
        "x = torch.full((1,), accelerator.device.index + 1.0, device=accelerator.device)\n"
        "model(x).backward()\n"
        "gradients = accelerator.gather(model.module.weight.grad[0])\n"
        "accelerator.print(gradients.tolist(), x.device, accelerator.mixed_precision)\n"
    )
    launch = "python -m accelerate.commands.launch --multi_gpu --num_processes 2"
    line = f"{launch} --main_process_port 0 --mixed_precision fp16 script.py"
    assert run_command(line, tmp_path, TENON_DRIVER="host").stdout == "[1.5, 1.5] tenon:0 fp16\n"
