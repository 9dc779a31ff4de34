"""Runs one call on the CPU and on the device, from identical memory, and compares the outcomes."""

import contextlib
import os

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.support import DRIVER, ON_CUDA

PORTABLE = DRIVER == "opencl" or ON_CUDA
HAS_OWN_KERNELS = DRIVER == "sim" and os.environ.get("TENON_SIM_LEVEL") != "1"
HAS_KERNELS = HAS_OWN_KERNELS or PORTABLE
needs_kernels = pytest.mark.skipif(
    not HAS_KERNELS,
    reason="needs the whole kernel table; test_other_drivers.py runs it on sim",
)
needs_compiler = pytest.mark.skipif(
    not PORTABLE, reason="needs a driver that compiles; test_other_drivers.py runs it on OpenCL"
)

TOLERANCES = {
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.complex32: 1e-2,
    torch.float64: 1e-7,
    torch.complex128: 1e-7,
}


class OnCpu:
    """An argument that stays on the CPU for the device's call too."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"OnCpu({self.value!r})"


def transplant(arguments, device):
    """Copies of the tensors in `arguments`, with their strides, offsets and shared storages."""
    storages, tensors = {}, {}

    def copy(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().to(device, copy=True)
        storage = tensor.untyped_storage()
        if storage not in storages:
            raw = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage] = raw.to(device, copy=True).untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        view.set_(storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(view, tensor.is_conj())
        torch._C._set_neg(view, tensor.is_neg())
        return view

    def move(value):
        if isinstance(value, OnCpu):
            return value.value
        if isinstance(value, (str, torch.device)) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in tensors:
            tensors[id(value)] = copy(value).requires_grad_(value.requires_grad)
        return tensors[id(value)]

    return pytree.tree_map(move, arguments, is_leaf=lambda value: isinstance(value, torch.Size))


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def gradients(results, sources):
    """Those of a fixed, uneven weighting of the results, which every floating dtype holds."""
    results = [t for t in tensors_in(results) if t.requires_grad and t.layout == torch.strided]
    sources = [t for t in tensors_in(sources) if t.requires_grad and t.is_leaf]
    if not results or not sources:
        return []
    weights = [
        torch.arange(t.numel()).add(1).cos().bfloat16().view(t.shape).to(t.dtype).to(t.device)
        for t in results
    ]
    return torch.autograd.grad(results, sources, weights, allow_unused=True)


def observe(function, args, kwargs, device):
    """The call's results, its arguments afterwards, and their gradients."""
    args, kwargs = transplant((args, kwargs), device)
    results = function(*args, **kwargs)
    return results, (args, kwargs), gradients(results, (args, kwargs))


def assert_same(got, want, *, values=True, strides=False, tolerance=0):
    got, want = pytree.tree_leaves(got), pytree.tree_leaves(want)
    for ours, theirs in zip(got, want, strict=True):
        if isinstance(theirs, (bool, int, float, complex)):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        if not isinstance(theirs, torch.Tensor):
            assert not isinstance(ours, torch.Tensor)
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if strides and theirs.numel() > 1:
            layouts = zip(theirs.shape, ours.stride(), theirs.stride(), strict=True)
            assert all(size == 1 or a == b for size, a, b in layouts), (
                ours.stride(),
                theirs.stride(),
            )
        if values:
            inexact = theirs.dtype in TOLERANCES
            bound = max(tolerance, TOLERANCES[theirs.dtype]) if inexact else 0
            torch.testing.assert_close(ours.cpu(), theirs, rtol=bound, atol=bound, equal_nan=True)


def ops_off_the_driver():
    return sorted(row.op for row in torch.tenon.op_stats() if row.route != "driver")


@contextlib.contextmanager
def only_on_the_driver():
    torch.tenon.reset_op_stats()
    yield
    assert not ops_off_the_driver(), ops_off_the_driver()


def assert_like_cpu(function, *args, **kwargs):
    """The same values and strides as the CPU gives, or the same kind of error. True if it ran."""
    try:
        want = observe(function, args, kwargs, "cpu")
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        with pytest.raises(type(error)):
            observe(function, args, kwargs, "tenon")
        return False
    coarsest = max(TOLERANCES.get(t.dtype, 0) for t in tensors_in(want))
    assert_same(observe(function, args, kwargs, "tenon"), want, strides=True, tolerance=coarsest)
    return True
