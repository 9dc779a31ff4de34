"""Calls that must stay on the device, and match float64 on the CPU, forward and backward."""

import contextlib
import dataclasses
from collections.abc import Callable

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.ops.compare import observe, tensors_in
from torch_tenon import _C

aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")
# A 16-bit result may be rounded once.
PRECISION = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float64: 1e-11}
FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def real(*shape, seed=0):
    """Normal numbers, which are the same however many tests have run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def leaf(*shape, seed=0):
    return real(*shape, seed=seed).requires_grad_()


def whole(low, high, *shape, dtype=torch.int64):
    generator = torch.Generator().manual_seed(high + sum(shape))
    return torch.randint(low, high, shape, generator=generator, dtype=dtype)


def distinct(*shape):
    """Up to 256 numbers that differ even in bfloat16, so that no index depends on a tie."""
    return real(*shape).flatten().argsort().view(shape).div(8).sub(5).requires_grad_()


def channels_last(images):
    order = torch.channels_last if images.dim() == 4 else torch.channels_last_3d
    return images.detach().contiguous(memory_format=order).requires_grad_(images.requires_grad)


def names_of(op):
    """The names under which the tables may list an overload: its own, and its family's."""
    name = op.removeprefix("aten::")
    return {name, name.split(".")[0].removesuffix("_")}


@contextlib.contextmanager
def on_the_device(*operators):
    """Nothing inside may run on the CPU, and each of the operators must run."""
    torch.tenon.reset_op_stats()
    yield
    rows = torch.tenon.op_stats()
    assert [row.op for row in rows if row.route in ("staged", "borrowed")] == []
    assert set(operators) <= {name for row in rows for name in names_of(row.op)}


def converted(tree, dtype):
    def convert(tensor):
        if not tensor.is_floating_point():
            return tensor
        copy = tensor.detach().to(dtype, copy=tensor.dtype != dtype)
        return copy.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, convert, tree)


def assert_near(got, want, roundings=1):
    """Allows for the rounding of each result, and for float32 sums of terms like the largest."""
    assert got.is_tenon
    got, want = got.detach().cpu(), want.detach()
    if not got.is_floating_point():
        torch.testing.assert_close(got, want)
        return
    sizes = want.double().nan_to_num(0, 0, 0).abs()
    largest = sizes.max().item() if sizes.numel() else 0
    precision = PRECISION[got.dtype]
    spread = precision * roundings if roundings > 1 else min(precision, 1e-5)
    exact = want.double().where(want.to(got.dtype).isfinite(), want.to(got.dtype).double())
    torch.testing.assert_close(
        got.double(),
        exact,
        rtol=precision,
        atol=spread * largest + 1e-7 * precision,
        equal_nan=True,
    )


def layout(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel() > 0]


@dataclasses.dataclass
class Case:
    operators: list[str]
    function: Callable
    args: tuple
    kwargs: dict
    # More than one for a function that ATen composes of several operators.
    roundings: float = 1

    def check(self, dtype=torch.float32):
        args, kwargs = converted((self.args, self.kwargs), dtype)
        want = observe(self.function, *converted((args, kwargs), torch.float64), "cpu")
        with on_the_device(*self.operators):
            got = observe(self.function, args, kwargs, "tenon")
        for ours, exact in zip(tensors_in(got), tensors_in(want), strict=True):
            assert ours.dtype == (dtype if exact.dtype == torch.float64 else exact.dtype)
            assert_near(ours, exact, self.roundings)
        for part in (0, 2):
            assert [*map(layout, tensors_in(got[part]))] == [*map(layout, tensors_in(want[part]))]


def case(operators, function, *args, roundings=1, **kwargs):
    """`operators` names those that the call must reach."""
    return Case(operators.split(), function, args, kwargs, roundings)


def check(function, *args, dtype=torch.float32, **kwargs):
    case("", function, *args, **kwargs).check(dtype)


def each(cases):
    return pytest.mark.parametrize("call", cases, ids=lambda call: call.operators[0])


def assert_covers(subject, cases, but=""):
    """`but` names the operators that have tests of their own."""
    named = {name for call in cases for name in call.operators} | set(but.split())
    assert set(_C.ops.portable_operators()[subject]) - named == set()


@contextlib.contextmanager
def raises_by_the_next_wait(kind, match):
    with pytest.raises(kind, match=match):  # noqa: PT012
        yield
        torch.tenon.synchronize()
