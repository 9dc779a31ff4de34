"""Run by test_named_kernels.py, on counted_kernels.c."""

import ctypes
import os

import pytest
import torch
from torch.nn.functional import one_hot

from tests.support import assert_matches, put

VALUES = torch.tensor([[3, 0, 2, 1], [5, 0, 3, 1], [0, 0, 7, 6]])
_driver = ctypes.CDLL(os.environ["TENON_DRIVER"])


def was(outcome):
    """Whether a kernel has "computed" or "declined" a call since the last time of asking."""
    counter = ctypes.c_int32.in_dll(_driver, outcome)
    count, counter.value = counter.value, 0
    return count > 0


@pytest.fixture(autouse=True)
def _fresh():
    was("computed"), was("declined")


def longs(x, *shape):
    return x.new_full(shape, -1)


@pytest.mark.parametrize(
    ("call", "computed"),
    [
        (torch.nonzero, True),
        (lambda x: (x.t() > 2).nonzero(), True),
        (lambda x: torch.where(x > 5, torch.nan, x * -0.0).nonzero(), True),
        (lambda x: x[0].expand(2, 1, 4).nonzero(), True),
        (lambda x: torch.stack(torch.where(x > 2)), True),
        (lambda x: (0 * x).nonzero(), False),
        (lambda x: x[:0].nonzero(), False),
        (lambda x: x[0, 0].nonzero(), False),
        (lambda x: x.int().nonzero(), False),
        (lambda x: torch.nonzero(x, out=longs(x, 0)), True),
        (lambda x: torch.nonzero(x, out=longs(x, 8, 2)), True),
        (lambda x: torch.nonzero(x, out=longs(x, 2, 8).t()), False),
        (lambda x: torch.nonzero(0 * x, out=longs(x, 0)), False),
        (lambda x: x.masked_select(x > 2), True),
        (lambda x: (x / 4).t().masked_select(x[:, 0] > 0), True),
        (lambda x: x[:, :1].masked_select(x[0] > 0), True),
        (lambda x: x[0, 0].masked_select(x[0, 0] > 0), True),
        (lambda x: x.masked_select(x < 0), False),
        (lambda x: torch.masked_select(x, x > 2, out=longs(x, 0)), True),
        (lambda x: torch.masked_select(x, x > 2, out=longs(x, 10)[::2]), False),
        (lambda x: x.view(-1).bincount(), True),
        (lambda x: x[:, 2].bincount(minlength=3), True),
        (lambda x: x[:, 3].bincount(x[:, 0] / 4, minlength=9), True),
        (lambda x: x[0].bincount(x[1]), False),
        (lambda x: x[0, :0].bincount(minlength=2), False),
    ],
)
def test_the_values_are_the_cpus(call, computed):
    with torch.tenon.stream(torch.tenon.Stream(1)), torch.tenon.device(0):
        got = call(VALUES.to("tenon:1"))
        assert (str(got.device), was("computed")) == ("tenon:1", computed)
        assert_matches(got, call(VALUES))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("length", [1, 30])
@pytest.mark.parametrize(
    "call",
    [torch.nonzero, lambda x, out: torch.masked_select(x, x > 2, out=out)],
    ids=["nonzero", "masked_select"],
)
def test_an_out_argument_of_the_wrong_size_is_resized(call, length):
    x = put(VALUES)
    out = longs(x, length)
    assert call(x, out=out) is out
    assert_matches(out, call(VALUES, out=longs(VALUES, 0)))


def test_a_selection_has_its_gradient():
    x = put(VALUES.float()).requires_grad_()
    x.masked_select(x > 2).square().sum().backward()
    assert was("computed")
    assert_matches(x.grad, 2.0 * VALUES * (VALUES > 2))


@pytest.mark.parametrize(
    ("foreseen", "counted"),
    [
        (lambda x: x[x[0] % 3], lambda x: x[x > 2]),
        (lambda x: x[:, x[0]], lambda x: x[x[0, 2:], x[0] > 1]),
        (lambda x: one_hot(x, 9), one_hot),
        (
            lambda x: torch.repeat_interleave(x[0], output_size=6),
            lambda x: torch.repeat_interleave(x[0]),
        ),
    ],
)
def test_a_kernel_that_was_in_use_gets_no_new_kind_of_argument(foreseen, counted):
    x = put(VALUES)
    assert_matches(foreseen(x), foreseen(VALUES))
    assert was("declined")
    assert_matches(counted(x), counted(VALUES))
    assert not was("declined")
