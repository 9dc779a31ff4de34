"""Every operator that adds terms, in 16 bits, against float64."""

import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.ops.long_sums import CASES
from tests.ops.widen_rules import family, listed
from tests.support import once

pytestmark = pytest.mark.filterwarnings("ignore")


def outcome(case, dtype, device, as_dtype):
    """The results and gradients, for inputs that `dtype` holds exactly."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape, wanted):
        return (torch.rand(shape, generator=generator) + 0.5).to(dtype).to(device, wanted)

    inputs = [draw(shape, as_dtype).requires_grad_(case.differentiable) for shape in case.shapes]
    try:
        results = tree_leaves(case.function(*inputs))
        if not case.differentiable:
            return results
        upstream = draw(results[0].shape, results[0].dtype)
        grads = torch.autograd.grad(results[0], inputs, upstream, allow_unused=True)
    finally:
        torch.use_deterministic_algorithms(False)
    return results + [grad for grad in grads if grad is not None]


def roundings_off(got, want, dtype):
    """The largest error, in roundings of the element or of a typical one, if that is larger."""
    info, want = torch.finfo(dtype), want.detach()
    typical = want[want != 0].square().mean().sqrt().nan_to_num()
    step = want.abs().maximum(typical).clamp_min(info.smallest_normal) * info.eps / 2
    return ((got.detach().cpu().double() - want).abs() / step).max().item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_long_sum_is_rounded_once(name, dtype):
    case = CASES[name]
    got, want = outcome(case, dtype, "tenon", dtype), outcome(case, dtype, "cpu", torch.float64)
    assert all(each.is_tenon for each in got)
    errors = [roundings_off(*pair, dtype) for pair in zip(got, want, strict=True)]
    # The rest is float32's own error.
    assert all(error <= case.roundings + 0.25 for error in errors), errors


# The CPU's other operators: quantized, sparse or nested bookkeeping, views, random draws, dense
# linear algebra, and those that add a handful of terms at most.
NO_LONG_SUM = re.compile(
    r""".*(quantize|_test_|_foobar|_assert_|shift|dirichlet|gamma|jagged|_nested_|sparse).*
    |.*(indices|unique|view|glu|mkldnn|cholesky|unpool|shuffle).*
    |(elu|hardsigmoid|log_sigmoid|mish|softplus|softshrink)_backward
    |_(add_relu|amp_update_scale|convert_weight.*|fused_moving.*|int_mm|local_scalar_dense)
    |_(make_dep_token|reshape_alias|spdiags|transform_bias_rescale_qkv)
    |as_strided|binomial|complex|floor_divide|geqrf|linalg_cross|logspace|lu_unpack|native_dropout
    |ormqr|poisson|polar|range|rrelu_with_noise|sspaddmm|triangular_solve|unfold""",
    re.VERBOSE,
)


@once
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="lists the checkout's torch")
def test_no_operator_that_adds_is_left_out():
    torch.tenon.reset_op_stats()
    for case in CASES.values():
        outcome(case, torch.bfloat16, "tenon", torch.bfloat16)
    swept = {family(row.op) for row in torch.tenon.op_stats()}
    on_cpu, pointwise = set(), set()
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            tags = getattr(getattr(torch.ops.aten, packet), overload or "default").tags
            (pointwise if torch.Tag.pointwise in tags else on_cpu).add(family(name))
    others = (
        on_cpu - pointwise - listed("kExact") - listed("kNeedTheirDtype") - listed("kRoundOnce")
    )
    assert sorted(name for name in others - swept if not NO_LONG_SUM.fullmatch(name)) == []
    assert len(others & swept) > 150
