"""float8 in the kernels that torch.compile writes, and the scaled products between them."""

import pytest
import torch

from tests.amp import float8
from tests.amp.float8 import EVERY_CODE, hard_floats
from tests.compile.portable.test_kernels import operators
from tests.ops.compare import needs_compiler
from tests.support import assert_matches, put

pytestmark = needs_compiler


def test_casts_are_fused_and_round_at_once():
    def function(x, codes):
        casts = [x.to(dtype) for dtype in float8.FORMATS]
        wide = [codes.view(dtype).float() for dtype in float8.FORMATS]
        constant = torch.full_like(x, 0.3, dtype=float8.E4M3).float()
        return casts, [*wide, *(each.float() * 2 for each in casts), constant]

    x = hard_floats()
    if not float8.SATURATES:
        x = x.clamp(-448, 448)
    compiled, given = torch.compile(function, fullgraph=True), (put(x), put(EVERY_CODE))
    compiled(*given)
    torch.tenon.reset_op_stats()
    got, want = compiled(*given), function(x, EVERY_CODE)
    assert not operators()
    for ours, theirs in zip(got[0], want[0], strict=True):
        float8.assert_same_bits(ours, theirs)
    for ours, theirs in zip(got[1], want[1], strict=True):
        assert_matches(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sweep
@pytest.mark.parametrize("by_row", [False, True], ids=["by tensor", "by row"])
def test_a_linear_layer_has_only_its_products_left_as_operators(by_row):
    compiled = torch.compile(float8.loss_of, fullgraph=True)
    float8.assert_trains_like_float64(float8.train("tenon", by_row, compiled), by_row)
    given = [put(torch.ones(shape)) for shape in ((16, 32), (48, 32), (32, 48))]
    torch.tenon.reset_op_stats()
    compiled(given[0], *(each.requires_grad_() for each in given[1:]), by_row)
    assert operators() == {"aten::_scaled_mm"}
