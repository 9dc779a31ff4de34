"""Max and average pooling."""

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
    distinct,
    each,
    leaf,
)

pytestmark = needs_compiler

IMAGES, VOLUMES = distinct(2, 3, 7, 6), distinct(1, 2, 5, 4, 6)


def both(name):
    return f"{name} {name}_backward"


def unpooled(pool, unpool):
    return lambda x: unpool(*pool(x, 2, return_indices=True), 2)


CASES = [
    *(
        each_case
        for n, x in (
            (2, IMAGES),
            (2, channels_last(IMAGES)),
            (2, distinct(3, 7, 6)),
            (3, VOLUMES),
            (3, channels_last(VOLUMES)),
        )
        for each_case in (
            case(
                both(f"max_pool{n}d_with_indices"),
                getattr(F, f"max_pool{n}d"),
                x,
                3,
                2,
                1,
                ceil_mode=True,
                return_indices=True,
            ),
            case(both(f"avg_pool{n}d"), getattr(F, f"avg_pool{n}d"), x, 3, 2, 1, True, False),
            case(both(f"adaptive_max_pool{n}d"), getattr(F, f"adaptive_max_pool{n}d"), x, 3, True),
            case(
                both(f"_adaptive_avg_pool{n}d"),
                getattr(F, f"adaptive_avg_pool{n}d"),
                x,
                (8, 3, 4)[:n],
            ),
        )
    ),
    case("max_pool2d_with_indices", F.max_pool2d, IMAGES, (2, 3), (1, 2), 1, (3, 2)),
    case(
        "max_pool2d_with_indices",
        F.max_pool2d,
        torch.tensor([[[1, NAN, -INF, -INF, 2, 2]]]),
        (1, 2),
        return_indices=True,
    ),
    case("max_pool2d_with_indices", F.max_pool2d, leaf(0, 2, 4, 4), 2),
    case("avg_pool2d", F.avg_pool2d, IMAGES, 4, 3, 2, True, True),
    case("avg_pool2d", F.avg_pool2d, IMAGES, 2, divisor_override=3),
    case("avg_pool2d", F.avg_pool1d, leaf(2, 3, 9), 2),
    case("max_unpool2d", unpooled(F.max_pool2d, F.max_unpool2d), IMAGES),
    case("max_unpool3d", unpooled(F.max_pool3d, F.max_unpool3d), VOLUMES),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Pooling", CASES)


@pytest.mark.sweep
@FLOATS
@pytest.mark.parametrize("arrange", [lambda x: x, channels_last], ids=["first", "last"])
def test_real_sizes(arrange, dtype):
    x = arrange(leaf(2, 8, 224, 224))
    check(F.max_pool2d, x, 3, 2, 1, dtype=dtype)
    check(F.avg_pool2d, x, 3, 2, 1, dtype=dtype)
    check(F.adaptive_avg_pool2d, x, (2, 5), dtype=dtype)
