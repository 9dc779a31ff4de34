"""Padding, interpolation, and sampling at a grid's points."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    FLOATS,
    INF,
    NAN,
    assert_covers,
    case,
    channels_last,
    check,
    each,
    leaf,
    whole,
)

pytestmark = needs_compiler

INPUTS = {1: leaf(2, 3, 7), 2: leaf(2, 3, 5, 6), 3: leaf(1, 2, 4, 5, 3)}
IMAGES = INPUTS[2]
SIZES = (9, 3, 7)
PADDINGS = ("zeros", "border", "reflection")


def both(name):
    return f"{name} {name}_backward"


def grid(*shape):
    """Some points are outside, and none is on the edge of a cell."""
    return (whole(-48, 48, *shape) / 32 + 1 / 64).requires_grad_()


def cases_of(n, x):
    linear = ("linear", "bilinear", "trilinear")[n - 1]
    for name, mode in (("reflection", "reflect"), ("replication", "replicate")):
        yield case(both(f"{name}_pad{n}d"), F.pad, x, (2, 1, -1, 3, 1, 0)[: 2 * n], mode)
    yield case(both(f"upsample_nearest{n}d"), F.interpolate, x, scale_factor=1.75)
    yield case(
        both(f"_upsample_nearest_exact{n}d"),
        F.interpolate,
        x,
        scale_factor=1.375,
        mode="nearest-exact",
    )
    for corners in (False, True):
        yield case(
            both(f"upsample_{linear}{n}d"), F.interpolate, x, SIZES[:n], None, linear, corners
        )
    if n == 2:
        yield case(both("upsample_bicubic2d"), F.interpolate, x, SIZES[:2], mode="bicubic")
        for mode in ("bilinear", "bicubic"):
            yield case(
                both(f"_upsample_{mode}2d_aa"), F.interpolate, x, (8, 2), mode=mode, antialias=True
            )


CASES = [
    *(call for n, x in INPUTS.items() for call in cases_of(n, x)),
    *(call for n in (2, 3) for call in cases_of(n, channels_last(INPUTS[n]))),
    case("upsample_nearest2d", F.interpolate, whole(0, 256, 1, 2, 3, 3, dtype=torch.uint8), 6),
    case("upsample_bilinear2d", F.interpolate, IMAGES, 1, None, "bilinear", True),
    *(
        case(
            both("grid_sampler_2d"), F.grid_sample, IMAGES, grid(2, 3, 4, 2), mode, padding, corners
        )
        for mode, corners in (("bilinear", False), ("nearest", True), ("bicubic", False))
        for padding in PADDINGS
    ),
    case(
        both("grid_sampler_3d"), F.grid_sample, INPUTS[3], grid(1, 2, 3, 2, 3), align_corners=True
    ),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Padding and resampling", CASES)


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_wild_grid_reads_only_the_image(padding):
    points = torch.tensor([INF, -INF, NAN, 3e38, -3e38, 1e10], device="tenon").view(1, 1, 3, 2)
    got = F.grid_sample(torch.ones(1, 1, 3, 3, device="tenon"), points, "bilinear", padding, False)
    assert got.flatten().tolist() == [padding != "zeros"] * 3


@pytest.mark.sweep
@FLOATS
def test_real_sizes(dtype):
    x = leaf(2, 3, 224, 224)
    check(F.pad, x, (3, 3, 3, 3), "reflect", dtype=dtype)
    check(F.interpolate, channels_last(x), scale_factor=2, dtype=dtype)
    # The scales are powers of two, since a float32 coordinate near 224 is only good to 1e-5.
    check(F.interpolate, x, 448, mode="bilinear", dtype=dtype)
    check(F.interpolate, x, 56, mode="bicubic", antialias=True, dtype=dtype)
    check(F.grid_sample, x, grid(2, 100, 100, 2), align_corners=True, dtype=dtype)
