"""The TENON backend of torch.distributed.rpc. worker0's tenon:0 is worker1's tenon:1."""

import itertools
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed import autograd, rpc

from tests import ranks
from tests.docs import blocks, run_command
from tests.support import DRIVERS, assert_matches, needs_torchscript, once, put, ramp

pytestmark = once

LOOPBACK = {"TP_SOCKET_IFNAME": "lo"}
_meetings = itertools.count()


def options(folder, **given):
    from torch_tenon.rpc import TenonRpcBackendOptions

    meeting = f"file://{folder}/{next(_meetings)}"
    return TenonRpcBackendOptions(init_method=meeting, num_worker_threads=4, **given)


def join(rank, world, folder):
    maps = [{"worker1": {0: 1}, "worker0": {"cpu": "tenon:0"}}, {"worker0": {"tenon:1": 0}}]
    chosen = options(folder, device_maps=maps[rank])
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=world, rpc_backend_options=chosen)


def leave(rank, world):
    rpc.shutdown()


def on_worker0(rank, world, body):
    return body() if rank == 0 else None


@pytest.fixture(scope="module", params=["host", "sim3"])
def group(request):
    settings = {"TENON_SIM_SLOW_PRIORITY_MS": "100", **LOOPBACK}
    with tempfile.TemporaryDirectory() as folder, ranks.Ranks(2, request.param, **settings) as both:
        both.run(join, folder)
        yield both
        both.run(leave)


def echo(*values):
    return values


def places(*tensors):
    return [str(tensor.device) for tensor in tensors]


def call(function, *args, to="worker1"):
    return rpc.rpc_sync(to, function, args=args)


def python_functions():
    x = ramp(3, 4)
    assert call(places, put(x), x) == ["tenon:1", "cpu"]
    values = [x, x.T, x[1:, ::2], x.bfloat16(), x > 4, x.cfloat().conj(), x[:0], x[0, 0]]
    *back, host = call(echo, *map(put, values), x)
    for got, want in zip(back, values, strict=True):
        assert got.device == torch.device("tenon:0")
        assert_matches(got, want, rtol=0, atol=0)
    assert host.is_cpu
    assert_matches(call(echo, put(x.to_sparse()))[0].to_dense(), x)
    assert call(places, x, to="worker0") == ["tenon:0"]
    assert call(echo, x, to="worker0")[0].is_cpu


def views_of_one_storage():
    whole = put(ramp(3, 4))
    whole, column = call(echo, whole, whole[:, 2])
    column.zero_()
    assert_matches(whole, ramp(3, 4) * torch.tensor([1, 1, 0, 1]))


def builtin_operators():
    futures = [rpc.rpc_async("worker1", torch.add, args=(put(ramp(3)), n)) for n in range(20)]
    for n, result in enumerate(torch.futures.wait_all(futures)):
        assert_matches(result, ramp(3) + n)
    chained = futures[1].then(lambda done: done.value() * 2)
    assert_matches(chained.wait(), (ramp(3) + 1) * 2)


def fetch(reference):
    value = reference.to_here()
    return str(value.device), value


def remote_references():
    built_in = rpc.remote("worker1", torch.mul, args=(put(ramp(3)), 2))
    assert_matches(built_in.to_here(), ramp(3) * 2)
    assert_matches(rpc.remote("worker1", echo, args=(put(ramp(3)),)).to_here()[0], ramp(3))
    assert call(fetch, built_in)[0] == "tenon:1"
    assert_matches(built_in.rpc_sync().neg(), ramp(3) * -2)
    place, value = call(fetch, rpc.RRef(put(ramp(3))))
    assert place == "tenon:1"
    assert_matches(value, ramp(3))


def work_on_a_slow_stream():
    x, y, real = torch.zeros(3, device="tenon"), torch.zeros(3, device="tenon"), put(ramp(3))
    torch.tenon.synchronize()
    with torch.tenon.stream(torch.tenon.Stream(priority=-3)):
        assert_matches(call(torch.neg, x.copy_(real)), -ramp(3))
        reference = rpc.RRef(y.copy_(real))
    assert_matches(call(fetch, reference)[1], ramp(3))


def make_on(device):
    return torch.ones(1, device=device)


def unmapped_devices():
    stray = torch.ones(1, device="tenon:1")
    for function in (echo, torch.neg):
        with pytest.raises(
            RuntimeError, match="worker0 cannot send a tensor on tenon:1 to worker1"
        ):
            call(function, stray)
    with pytest.raises(RuntimeError, match="cannot send a tensor on tenon:1"):
        rpc.remote("worker1", echo, args=(stray,))
    with pytest.raises((RuntimeError, ValueError), match=r"device\S* .*tenon:0|tensor on tenon:0"):
        call(make_on, "tenon:0")
    with pytest.raises(ValueError, match="invalid literal"):
        call(int, "one")
    assert_matches(call(make_on, "tenon:1"), torch.ones(1))


def weights_of(module):
    return module.local_value().weight.detach()


def training_a_remote_module():
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer

    layer = RemoteModule("worker1/tenon:1", torch.nn.Linear, args=(4, 3, False))
    weight = call(weights_of, layer.get_module_rref()).cpu().requires_grad_()
    scale, own = torch.ones(4, requires_grad=True), torch.ones(4, device="tenon").requires_grad_()
    optimizer = DistributedOptimizer(
        torch.optim.SGD, [*layer.remote_parameters(), rpc.RRef(own)], lr=0.1
    )
    reference = torch.optim.SGD([weight, scale], lr=0.1)
    for _ in range(3):
        x = torch.randn(2, 4)
        with autograd.context() as context:
            output = layer.get_module_rref().rpc_sync().forward(put(x) * own)
            autograd.backward(context, [output.square().mean()])
            optimizer.step(context)
        reference.zero_grad()
        ((x * scale) @ weight.T).square().mean().backward()
        reference.step()
        assert_matches(own, scale)
        assert_matches(call(weights_of, layer.get_module_rref()), weight)
    assert_matches(layer(put(x)), x @ weight.T)


@pytest.mark.parametrize(
    "body",
    [
        python_functions,
        views_of_one_storage,
        builtin_operators,
        remote_references,
        work_on_a_slow_stream,
        unmapped_devices,
        training_a_remote_module,
    ],
    ids=lambda body: body.__name__,
)
def test_calls_with(group, body):
    group.run(on_worker0, body)


def scripted(rank, world):
    @torch.jit.script
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    dist.barrier()
    assert_matches(call(double, put(ramp(3)), to=f"worker{1 - rank}"), ramp(3) * 2)


@needs_torchscript
def test_torchscript(group):
    group.run(scripted)


def calling_a_worker_that_is_in_a_collective(rank, world):
    x = put(ramp(3))
    if rank == 0:
        x = call(torch.neg, x)
    dist.all_reduce(x)
    assert_matches(x, torch.zeros(3))


def test_a_worker_serves_calls_while_it_waits_in_a_collective(group):
    group.run(calling_a_worker_that_is_in_a_collective)


def starts(rank, world, folder):
    def start(chosen, world_size=world, **more):
        name = f"worker{rank}"
        rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=chosen, **more)

    for bad, message in [
        ({"device_maps": {"nobody": {0: 0}}}, "from worker0 to nobody names no worker"),
        ({"device_maps": {"worker1": {0: 7}}}, "names tenon:7, but worker1 has 2 tenon devices"),
        ({"device_maps": {"worker1": {0: 0}}, "devices": [1]}, "`devices` of worker0 lack"),
    ]:
        with pytest.raises(ValueError, match=message):
            start(options(folder, **(bad if rank == 0 else {})))

    def stock(**given):
        return rpc.TensorPipeRpcBackendOptions(init_method=options(folder).init_method, **given)

    with pytest.raises(ValueError, match="TenonRpcBackendOptions"):
        start(stock(device_maps={"worker1": {"tenon:0": "tenon:0"}}))
    start(stock(), backend=rpc.BackendType.TENSORPIPE)
    assert call(torch.add, ramp(2), 1).tolist() == [2, 3]
    rpc.shutdown()

    chosen = options(folder, device_maps={"worker1": {0: 1}}, devices=[0, 1])
    start(chosen, backend=rpc.backend_registry.BackendType.TENON)
    with pytest.raises(RuntimeError, match="worker1 cannot return a tensor on tenon:0"):
        call(make_on, "tenon:0")
    rpc.shutdown()


def test_bad_maps_raise_on_every_worker_and_the_stock_backend_still_works(tmp_path):
    with ranks.Ranks(2, "host", backend=None, **LOOPBACK) as both:
        both.run(starts, str(tmp_path))


def fails_late(rank, world, folder):
    join(rank, world, folder)
    if rank == 0:
        never_written = rpc.remote(
            "worker1", torch.gather, (put(ramp(3)), 0, put(torch.tensor([7])))
        )
        for _ in range(3):
            with pytest.raises(RuntimeError, match=r"gather|serves no more calls"):
                never_written.to_here()
        with pytest.raises(RuntimeError, match="failed on worker1, so it serves no more calls"):
            call(torch.neg, put(ramp(3)))
    dist.barrier()
    rpc.shutdown(graceful=False)


def test_no_result_is_served_after_a_late_failure(tmp_path):
    with ranks.Ranks(2, "sim3", **LOOPBACK) as both:
        both.run(fails_late, str(tmp_path))


def dynamic(rank, world, port):
    from torch_tenon.rpc import TenonRpcBackendOptions

    given = {"device_maps": {"worker0": {0: 1, 1: 0}}} if rank else {"devices": [1]}
    chosen = TenonRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}", **given)
    rpc.init_rpc(f"worker{rank}", rank=rank, rpc_backend_options=chosen)
    dist.barrier()
    if rank == 1:
        assert call(places, ramp(2).to("tenon:0"), to="worker0") == ["tenon:1"]
        with pytest.raises(RuntimeError, match="tenon:0, which is not among its RPC devices"):
            call(places, ramp(2).to("tenon:1"), to="worker0")
    dist.barrier()
    rpc.shutdown()


def test_a_group_with_no_fixed_size():
    port = dist.TCPStore("127.0.0.1", 0, is_master=True).port
    with ranks.Ranks(2, "sim3", **LOOPBACK) as both:
        both.run(dynamic, port)


def bad_options(rank, world):
    from torch_tenon.rpc import TenonRpcBackendOptions as Options

    for given, message in [
        ({"device_maps": {"w": {0: 1, 1: 1}}}, "both tenon:0 and tenon:1 are mapped to tenon:1"),
        ({"device_maps": {"w": {"tenon": 1}}}, "with an index, but got 'tenon'"),
        ({"device_maps": {"w": {0: "cuda:0"}}}, "but got 'cuda:0'"),
        ({"devices": [0, "tenon:0"]}, "distinct tenon devices"),
        ({"devices": ["cpu"]}, "distinct tenon devices"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            Options(**given)
    kept = Options(device_maps={"w": {0: 1}})
    with pytest.raises(ValueError, match="tenon:0 is mapped to both tenon:1 and tenon:0"):
        kept.set_device_map("w", {0: 0})
    kept.set_device_map("w", {1: "cpu"})
    pairs = {str(source): str(target) for source, target in kept.device_maps["w"].items()}
    assert pairs == {"tenon:0": "tenon:1", "tenon:1": "cpu"}


def test_bad_options_are_refused():
    ranks.run(bad_options, driver="host")


@pytest.mark.parametrize("driver", ["host", pytest.param("sim3", marks=pytest.mark.sweep)])
def test_the_example_in_the_docs(tmp_path, driver):
    (code,), (command,) = blocks("rpc.md", "python"), blocks("rpc.md", "sh")
    (tmp_path / "workers.py").write_text(code)
    printed = run_command(command, tmp_path, **DRIVERS[driver], **LOOPBACK).stdout
    assert "tensor([2., 2.], device='tenon:0')\ntensor([3., 3.], device='tenon:0')" in printed
