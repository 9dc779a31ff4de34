"""Loss scaling in one process."""

import contextlib
import functools
import inspect
import subprocess

import pytest
import torch
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from tests.support import once, put, ramp, run_python
from torch_tenon import patches

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "adam": functools.partial(torch.optim.Adam, lr=0.1, weight_decay=0.1),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.1, amsgrad=True),
}
SCALERS = {
    "generic": functools.partial(torch.amp.GradScaler, "tenon"),
    "tenon": torch.tenon.amp.GradScaler,
    "sharded": ShardedGradScaler,
}


def follow_schedule(scaler, optimizer_name, home, fused):
    """Steps 0 and 3 overflow. The rest must match an unscaled CPU run that never saw them."""
    weight, reference = nn.Parameter(ramp(5).to(home)), nn.Parameter(ramp(5))
    optimizer = OPTIMIZERS[optimizer_name]([weight], fused=fused)
    plain = OPTIMIZERS[optimizer_name]([reference])
    for step, scale in enumerate([32, 32, 64, 32, 32]):
        x = ramp(5).add(step).sin()
        if step in (0, 3):
            x[step] = torch.inf
        else:
            (reference.square() * x).sum().backward()
            plain.step()
        scaler.scale((weight.to("tenon").square() * put(x)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale
        torch.testing.assert_close(weight.detach().cpu(), reference.detach())
        optimizer.zero_grad()
        plain.zero_grad()


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("home", ["tenon", "cpu"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("scaler", SCALERS)
def test_overflows_are_skipped_and_the_scale_adapts(scaler, optimizer, home, fused, monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *_, **__: pytest.fail("it compiles"))
    follow_schedule(SCALERS[scaler](init_scale=64.0, growth_interval=2), optimizer, home, fused)


def test_stock_fused_sgd_mishandles_an_overflow_in_the_first_step():
    scaler = torch.amp.GradScaler("tenon", init_scale=64.0, growth_interval=2)
    with patches.disabled("grad_scaler"), pytest.raises(AssertionError, match="not close"):
        follow_schedule(scaler, "sgd", "tenon", fused=True)


@once
def test_offloaded_gradients_wait_for_the_scale_on_a_slow_stream():
    code = """
        import torch, torch_tenon

        def trained():
            weight = torch.nn.Parameter(torch.ones(2))
            optimizer = torch.optim.Adam([weight], lr=0.5, fused=True)
            scaler = torch.amp.GradScaler("tenon", init_scale=4.0)
            with torch.tenon.stream(torch.tenon.Stream(priority=-3)):
                scaler.scale(torch.ones((), device="tenon"))
                weight.grad = torch.full((2,), 12.0)
                scaler.unscale_(optimizer)
                scaler.step(optimizer)
            torch.tenon.synchronize()
            return weight.grad.tolist(), weight.tolist()

        with torch_tenon.patches.disabled("grad_scaler"):
            assert trained()[0] != [3, 3]
        assert trained() == ([3, 3], [0.5, 0.5])
    """
    run_python(code, TENON_DRIVER="sim", TENON_SIM_SLOW_PRIORITY_MS="100")


def test_sharded_scaler_finds_the_device():
    scaler = ShardedGradScaler()
    assert (scaler._device, scaler.is_enabled()) == ("tenon", True)


def assert_is_for_cuda(make):
    """Such a scaler turns itself off where torch has no GPU."""
    usable = torch.cuda.is_available()
    with contextlib.nullcontext() if usable else pytest.warns(UserWarning, match="Disabling"):
        scaler = make()
    assert (scaler._device, scaler.is_enabled()) == ("cuda", usable)


@pytest.mark.skipif(
    inspect.signature(ShardedGradScaler).parameters["device"].default != "cuda",
    reason="this torch's own scaler finds the accelerator",
)
def test_sharded_scaler_needs_its_patch_for_that():
    with patches.disabled("sharded_grad_scaler"):
        assert_is_for_cuda(ShardedGradScaler)


def test_sharded_scaler_for_another_device_is_stock():
    assert_is_for_cuda(functools.partial(ShardedGradScaler, "cuda"))
    scaler, weight = ShardedGradScaler("cpu"), nn.Parameter(torch.ones(1))
    scaler.scale(weight.sum()).backward()
    with pytest.raises(ValueError, match="process group has not been initialized"):
        scaler.unscale_(torch.optim.SGD([weight]))


def test_sharded_scaler_unscales_sparse_and_float16_gradients():
    table = nn.Embedding(3, 2, sparse=True, device="tenon")
    half = nn.Parameter(put(torch.ones(2).half()))
    scaler = ShardedGradScaler(init_scale=8.0)
    scaler.scale(table(put(torch.tensor([1, 1]))).sum() + 3 * half.sum()).backward()
    scaler.unscale_(torch.optim.SGD([table.weight, half]))
    assert table.weight.grad.cpu().to_dense().tolist() == [[0, 0], [2, 2], [0, 0]]
    assert half.grad.tolist() == [3, 3]


def test_state_dict_is_interchangeable_with_stock():
    ours = ShardedGradScaler(init_scale=64.0, growth_interval=2)
    follow_schedule(ours, "adam", "tenon", fused=False)
    with patches.disabled():
        stock = ShardedGradScaler("cpu")
        stock.load_state_dict(ours.state_dict())
        saved = stock.state_dict()
    assert saved == {
        "scale": 32.0,
        "growth_factor": 2.0,
        "backoff_factor": 0.5,
        "growth_interval": 2,
        "_growth_tracker": 1,
    }
    again = ShardedGradScaler()
    again.load_state_dict(saved)
    assert again.state_dict() == saved
