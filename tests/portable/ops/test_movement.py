"""Operators that move elements."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    NAN,
    assert_covers,
    case,
    channels_last,
    check,
    each,
    leaf,
    real,
    whole,
)

pytestmark = needs_compiler

X = leaf(2, 8, 4, 6)
PATCHES = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}

CASES = [
    case("flip", torch.flip, X, (0, -1)),
    case("flip", torch.flip, channels_last(X), (1,)),
    case("flip", torch.flip, real(0, 3), (0,)),
    case("flip", torch.flip, torch.complex(real(3), real(3, seed=1)), (0,)),
    case("roll", torch.roll, X, (-9, 2), (1, 3)),
    case("roll", torch.roll, whole(0, 9, 3, 4), 5),
    case("pixel_shuffle pixel_unshuffle", F.pixel_shuffle, X, 2),
    case("pixel_unshuffle", F.pixel_unshuffle, channels_last(X), 2),
    case("channel_shuffle", F.channel_shuffle, channels_last(X), 2),
    case("native_channel_shuffle", F.native_channel_shuffle, X.detach(), 4),
    case("narrow_copy", torch.narrow_copy, X.detach(), 1, 2, 3),
    case("_stack", torch._stack, [real(2, 3), real(2, 3, seed=1)], 1),
    case("tril.out", torch.tril, X, -1),
    case("triu.out", lambda x: x.mT.triu_(2), torch.full((2, 5, 4), NAN)),
    case("unfold_backward", torch.Tensor.unfold, X, 1, 3, 2),
    case("unfold_backward", torch.Tensor.unfold, X, 3, 1, 4),
    case("im2col col2im", F.unfold, X, **PATCHES),
    case("col2im im2col", F.fold, leaf(12, 16), (4, 6), **PATCHES),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Moving elements", CASES)


@pytest.mark.sweep
def test_real_sizes():
    images = leaf(2, 3, 224, 224)
    check(F.unfold, images, 7, stride=4, padding=2)
    check(torch.roll, images, (3, -3), (2, 3))
    check(torch.flip, images, (3,))
    check(torch.tril, images)
