"""What a Kernel refuses before it needs a compiler."""

import re

import pytest
import torch

from tests.support import once, put, ramp

Kernel = torch.tenon.Kernel
kernel = Kernel("TENON_KERNEL void k(TENON_GLOBAL float* out, float a, unsigned char n) {}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("void k(float* out) {}", "but this one has 0"),
        ("/* TENON_KERNEL void k(float* out) {} */", "but this one has 0"),
        ("#define K \\\n TENON_KERNEL void k(float* out) {}", "but this one has 0"),
        ("TENON_KERNEL void k(float* out) {}" * 2, "but this one has 2"),
        ("TENON_KERNEL void k(void) {}", "needs a pointer that is not const"),
        ("TENON_KERNEL void k(const float* x, int n) {}", "needs a pointer that is not const"),
        ("TENON_KERNEL void k(float* out, tenon_float16 a) {}", "Make that number a float"),
        ("TENON_KERNEL void k(\n#if 0\nunsigned\n#endif\nint* out) {}", "a preprocessor line"),
        *(
            (f"TENON_KERNEL void k({declaration}) {{}}", f"k has the parameter `{declaration}`")
            for declaration in ("T* x", "char* x", "float** x", "float x[3]", "float*", "int")
        ),
        ("TENON_KERNEL void k(float* out, unsigned int) {}", "the parameter `unsigned int`"),
    ],
)
def test_a_heading_that_cannot_be_called(source, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Kernel(source)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x: (x, 1), TypeError, "k takes 3 arguments (out, a, n), but got 2"),
        (lambda x: (1, 1, 1), TypeError, "`out` takes a tensor, but got int"),
        (lambda x: (x.long(), 1, 1), TypeError, "of torch.float32, but got torch.int64"),
        (lambda x: (x.cpu(), 1, 1), ValueError, "`out` got a tensor that is on cpu"),
        (lambda x: (x._neg_view(), 1, 1), ValueError, "resolve_neg"),
        (lambda x: (x, x[0], 1), TypeError, "`a` is a C float, but got Tensor"),
        (lambda x: (x, 1e39, 1), OverflowError, "`a` is a C float, which cannot hold 1e+39"),
        (lambda x: (x, 1, 1.0), TypeError, "`n` is a C unsigned char, but got float"),
        (lambda x: (x, 1, 256), OverflowError, "cannot hold 256"),
        (lambda x: (x, 1, -1), OverflowError, "cannot hold -1"),
    ],
)
def test_an_argument_that_does_not_fit(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kernel(*arguments(put(ramp(4))), groups=1)


def test_a_call_needs_one_size():
    x = put(ramp(4))
    for sizes in ({}, {"groups": 1, "items": 1}):
        with pytest.raises(TypeError, match="needs either groups= or items="):
            kernel(x, 1, 1, **sizes)
    with pytest.raises(ValueError, match="cannot run -1 groups"):
        kernel(x, 1, 1, groups=-1)


@once
def test_a_driver_with_no_compiler_says_so():
    assert not Kernel.is_available()
    x = put(ramp(4))
    for call in (Kernel.group_size, kernel.compile, lambda: kernel(x, 1, 1, groups=1)):
        with pytest.raises(NotImplementedError, match="The host driver has no compiler"):
            call()
    assert x._version == 0
