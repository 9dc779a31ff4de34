"""Tests in PyTorch's style, which test_plugin.py copies into a checkout of its own making."""

# ruff: noqa: PT009

import ctypes
import unittest

import torch
from torch.testing._internal.common_cuda import TEST_MULTIGPU, SM80OrLater
from torch.testing._internal.common_device_type import (
    dtypes,
    dtypesIfCUDA,
    instantiate_device_type_tests,
    onlyCPU,
    onlyCUDA,
    ops,
    tol,
    toleranceOverride,
)
from torch.testing._internal.common_dtype import custom_types, empty_types
from torch.testing._internal.common_utils import TEST_CUDA, TestCase, requires_cuda
from torch.testing._internal.opinfo.core import DecorateInfo, OpInfo

CUDA_VERSION = int(torch.version.cuda.split(".")[0]) if TEST_CUDA else None

NEGATION = OpInfo(
    "neg",
    dtypes=empty_types(),
    dtypesIfCUDA=custom_types(torch.float16, *([torch.bfloat16] if SM80OrLater else [])),
    decorators=(
        DecorateInfo(toleranceOverride({torch.bfloat16: tol(0.25, 0)}), device_type="cuda"),
        DecorateInfo(unittest.skip("Not on CUDA."), device_type="cuda", dtypes=(torch.float16,)),
    ),
)


def check(tensor):
    """Printing gives the true name of the device."""
    assert f"device='{torch._C._get_privateuse1_backend_name()}:" in repr(tensor)


class TestGeneric(TestCase):
    @onlyCUDA
    def test_only_cuda(self, device):
        check(torch.ones(2, device=device))
        self.assertNotEqual(torch.cuda.current_stream(), torch.cuda.default_stream())

    @onlyCPU
    def test_only_cpu(self, device):
        self.fail("It ran.")

    @dtypes(torch.float64)
    @dtypesIfCUDA(torch.float16)
    def test_dtypes(self, device, dtype):
        check(torch.ones(2, device=device, dtype=dtype))

    @ops([NEGATION])
    def test_operator(self, device, dtype, op):
        check(op(torch.ones(2, device=device, dtype=dtype)))
        self.assertEqual(self.precision, 0.25, atol=0, rtol=0)

    def test_forgets_the_device(self, device):
        self.assertEqual(torch.ones(2).sum(), 2)


instantiate_device_type_tests(TestGeneric, globals())


class TestPlain(TestCase):
    @requires_cuda
    def test_method(self):
        check(torch.nn.Linear(2, 2).cuda().weight)

    @unittest.skipIf(not TEST_MULTIGPU, "There is one GPU.")
    def test_staged(self):
        check(torch.eye(2, device="cuda:1").inverse())

    def test_event(self):
        torch.cuda.current_stream().record_event().synchronize()

    def test_cpu(self):
        self.assertEqual(torch.ones(2).sum(), 2)

    def test_late_failure(self):
        torch.ones(2, device="cuda").index_select(0, torch.tensor([5], device="cuda"))

    def test_listed_failure(self):
        raise ValueError("the known cause")

    def test_listed_with_another_failure(self):
        raise ValueError("a wrong number")

    def test_listed_pass(self):
        torch.ones(2, device="cuda")

    def test_listed_subtest(self):
        for number in range(3):
            with self.subTest(number):
                self.assertNotEqual(number, 1, "the known cause")

    def test_subtest(self):
        for number in range(3):
            with self.subTest(number):
                self.assertNotEqual(torch.tensor(number, device="cuda"), 1)

    def test_sometimes(self):
        torch.ones(2, device="cuda")

    def test_other_version(self):
        raise ValueError("the known cause")

    def test_never_run(self):
        self.fail("It ran.")

    @unittest.expectedFailure
    def test_pytorch_expects_a_failure(self):
        torch.ones(2, device="cuda")


class TestFatal(TestCase):
    def test_1_crash(self):
        ctypes.string_at(0)

    def test_2_hang(self):
        # Unlike time.sleep, this keeps the GIL.
        ctypes.PyDLL(None).sleep(600)

    def test_3_after_both(self):
        check(torch.ones(2).cuda())
