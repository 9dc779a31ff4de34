"""With a CUDA build of torch and a GPU, torch.cuda.is_available() is true beside the device."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.checkpoint.staging import DefaultStager
from torch.nn.parallel import DistributedDataParallel

from tests import ranks
from tests.support import once, run_python

pytestmark = once


def beside_a_gpu(rank, world, body, *args):
    """Whatever would use that GPU fails."""
    refuse = mock.Mock(side_effect=AssertionError("it went to CUDA"))
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 8,
        current_device=lambda: 0,
        is_current_stream_capturing=lambda: False,
        **dict.fromkeys(["current_stream", "stream", "synchronize", "cudart"], refuse),
    ):
        body(rank, *args)


def checkpoint(rank, folder):
    state = {"x": torch.arange(6.0, device="tenon"), "y": torch.ones(2)}
    dcp.save(state, checkpoint_id=folder / "now")
    dcp.async_save(
        state, checkpoint_id=folder / "later", async_stager=DefaultStager()
    ).upload_completion.result()
    for name in ("now", "later"):
        dcp.load(
            loaded := {key: value * 0 for key, value in state.items()}, checkpoint_id=folder / name
        )
        torch.testing.assert_close(loaded, state)


def power_sgd(rank, _):
    model = DistributedDataParallel(nn.Linear(32, 32, bias=False).to("tenon"))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        model.zero_grad()
        model(torch.ones(1, 32, device="tenon")).sum().backward()
    # A gradient of rank one survives the compression.
    torch.testing.assert_close(model.module.weight.grad.cpu(), torch.ones(32, 32))


def ddp_on_the_current_device(rank, _):
    model = DistributedDataParallel(
        nn.Linear(2, 2).to("tenon"), ["tenon"], output_device=torch.device("tenon")
    )
    assert (model.device_ids, model.output_device) == ([rank], rank)


def subgroups(rank, _):
    dist.barrier(dist.new_group(backend="gloo"), device_ids=[rank])
    assert dist.new_subgroups()[0].size() == torch.tenon.device_count()


@pytest.mark.parametrize("body", [checkpoint, power_sgd, ddp_on_the_current_device, subgroups])
@pytest.mark.parametrize("driver", ["host", "sim3"])
def test_torch_does_not_turn_to_cuda(driver, body, tmp_path):
    ranks.run(beside_a_gpu, body, tmp_path, driver=driver, TENON_STAGING="quiet")


def test_another_backends_barrier_keeps_its_device_ids():
    code = """
        import torch, torch_tenon, torch.distributed as dist

        class Group(dist.ProcessGroup):
            def barrier(self, opts):
                print(opts.device_ids, opts.device)

        dist.Backend.register_backend("other", lambda _, r, n, __: Group(r, n), devices=["cpu"])
        for backend in ("other", "gloo"):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            dist.barrier(device_ids=[3])
            if backend == "gloo":
                dist.barrier()
            dist.destroy_process_group()
    """
    assert run_python(code).stdout == "[3] cpu:3\n"
