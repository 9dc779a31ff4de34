"""Tests that choose their devices as PyTorch's distributed tests do, for the plugin to run.

Like those, this file never names the plugin's device, since it would then get other answers.
"""

# ruff: noqa: PT009, PT027

import copy
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal import common_distributed as common
from torch.testing._internal import common_fsdp as fsdp
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import get_cycles_per_ms
from torch.testing._internal.distributed._tensor import common_dtensor as dtensor

NAME = torch._C._get_privateuse1_backend_name()
device_type = torch.device(fsdp.get_devtype())
device_module = torch.get_device_module(device_type)


def check_place(test, tensor):
    test.assertEqual(tensor.device, torch.device(NAME, test.rank))
    test.assertIn(f"{NAME}:{NAME}", dist.get_backend_config())


def check_sum(test, device):
    x = torch.full((3,), test.rank + 1.0, device=device)
    dist.all_reduce(x)
    check_place(test, x)
    test.assertEqual(x.tolist(), [3.0] * 3)


def check_matmul(test):
    whole = torch.arange(16.0).view(4, 4)
    x = distribute_tensor(whole, test.build_device_mesh(), [Shard(0)])
    test.assertEqual(x.to_local().device.type, device_type.type)
    test.assertEqual((x @ x).full_tensor().tolist(), (whole @ whole).tolist())
    return x.to_local()


def two_layers():
    torch.manual_seed(0)
    model = torch.nn.Sequential(fsdp.MLP(4), fsdp.MLP(4))
    reference = copy.deepcopy(model).double()
    for layer in model:
        fully_shard(layer)
    return fully_shard(model), reference


class TestSpawned(fsdp.FSDPTest):
    @common.requires_nccl()
    @common.requires_nccl_version((2, 10), "bfloat16")
    @common.requires_accelerator_dist_backend()
    @common.skip_if_lt_x_gpu(2)
    def test_gradients(self):
        model, reference = two_layers()
        batches = torch.randn(2, 3, 4)
        device_module._sleep(int(get_cycles_per_ms()))
        model(batches[self.rank].to(device_type)).sum().backward()
        (reference(batches.double()).sum() / 2).backward()
        for got, want in zip(model.parameters(), reference.parameters(), strict=True):
            check_place(self, got.grad.to_local())
            self.assertEqual(got.grad.full_tensor().cpu(), want.grad.float())

    def test_collectives_can_be_watched(self):
        model, _ = two_layers()
        x = torch.ones(3, 4, device=device_type.type)
        stock = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        calls = []
        with fsdp.patch_reduce_scatter(lambda *a, **k: calls.append(1) or stock(*a, **k)):
            model(x).sum().backward()
        self.assertEqual(len(calls), 2)
        with CommDebugMode() as mode:
            model(x).sum().backward()
        counts = {op.__name__: calls for op, calls in mode.get_comm_counts().items()}
        self.assertEqual(counts, {"_allgather_base_": 4, "_reduce_scatter_base_": 2})

    def test_only_the_cpu(self):
        dist.all_reduce(torch.ones(1))

    @common.skip_if_lt_x_gpu(3)
    def test_three_devices(self):
        self.fail()

    @common.requires_multicast_support()
    def test_multicast(self):
        self.fail()


class TestKeptRanks(fsdp.FSDPTestContinuous):
    def test_1_passes(self):
        check_sum(self, device_type)

    def test_2_fails(self):
        self.fail("on purpose")

    def test_3_passes(self):
        check_sum(self, device_type)


class TestThreads(fsdp.FSDPTestMultiThread):
    @common.skip_if_lt_x_gpu(1)
    def test_streams(self):
        with device_module.stream(device_module.Stream()):
            x = torch.zeros(3, device=device_type)
            for late in range(2):
                if self.rank == late:
                    device_module._sleep(20_000_000)
                x.fill_(self.rank + late + 1)
                dist.all_reduce(x)
                self.assertEqual(x.tolist(), [3.0 + 2 * late] * 3)
        self.assertEqual(x.device, torch.device(NAME, 0))
        with self.assertRaisesRegex(TypeError, "can't convert cuda:0 device type"):
            x.numpy()


class TestDTensor(dtensor.DTensorTestBase):
    @dtensor.with_comms
    def test_matmul(self):
        check_place(self, check_matmul(self))


class TestKeptDTensor(dtensor.DTensorContinuousTestBase):
    def test_matmul(self):
        x = distribute_tensor(torch.ones(4), self.build_device_mesh(), [Shard(0)])
        check_place(self, x.to_local())
        self.assertEqual(x.sum().full_tensor().item(), 4)


class TestThreadedDTensor(dtensor.DTensorOpTestBase):
    def test_matmul(self):
        check_matmul(self)


class TestLargeDTensor(dtensor.DTensorTestBase):
    world_size = 3

    @dtensor.with_comms
    def test_matmul(self):
        self.fail()


class TestGeneric(common.DistributedTestBase):
    world_size = 2

    def test_sum(self, device):
        self.create_pg(device)
        check_sum(self, torch.device(device).type)


instantiate_device_type_tests(TestGeneric, globals())


class TestEndings(common.DistributedTestBase):
    world_size = 2

    def test_crash(self):
        torch.ones(1, device=device_type)
        if self.rank == 1:
            os.abort()

    def test_hang(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path(os.environ["RANK_FOLDER"], str(os.getpid())).touch()
        time.sleep(600)


class TestThreadEndings(fsdp.FSDPTestMultiThread):
    def test_hang(self):
        threading.Event().wait(600 * self.rank)
