"""torch.compile leaves a scaled product the meaning that it has in eager mode."""

import pytest
import torch

from tests.amp import float8
from tests.support import assert_matches


@pytest.mark.parametrize("operator", [float8.first_operator, float8.second_operator])
def test_block_scales_are_read_in_their_own_order(operator):
    """With three blocks and three columns, either order has the same shape."""
    a, b = float8.Factor(4, 384, float8.PIECE), float8.Factor(3, 384, float8.PIECE)
    multiply, tensors = operator(a, b, None, torch.float32)
    got = torch.compile(multiply, fullgraph=True)(*tensors)
    assert_matches(got, float8.exact_product(a, b, None, torch.float32), rtol=0, atol=0)


@pytest.mark.sweep
def test_a_linear_layer_trains():
    compiled = torch.compile(float8.loss_of, fullgraph=True)
    float8.assert_trains_like_float64(float8.train("tenon", True, compiled), True)
