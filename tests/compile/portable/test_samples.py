"""PyTorch's own samples for operators, compiled, against the CPU's eager results and float64."""

import functools
import itertools

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.ops.compare import (
    TOLERANCES,
    OnCpu,
    assert_same,
    gradients,
    needs_compiler,
    observe,
    tensors_in,
    transplant,
)
from tests.ops.test_sweep import SORTS, DrawWatch, matches_float64, with_stable_ties

pytestmark = [needs_compiler, pytest.mark.filterwarnings("ignore")]


def calls_of(info, dtype, count):
    """Samples from all over the list, each with what the CPU makes of it."""
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(
        itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=differentiable), 60)
    )
    op = with_stable_ties(info.op) if info.name in SORTS else info.op
    for sample in samples[:: -max(len(samples) // count, 1)][:count]:
        args = (sample.input, *sample.args)
        if info.name == "tensor_split":  # No device may hold its indices.
            args = (sample.input, *map(OnCpu, sample.args))
        run = functools.partial(observe, op, args, sample.kwargs)
        if all(t.layout == torch.strided for t in tensors_in((args, sample.kwargs))):
            try:
                with DrawWatch() as watch:
                    run("cpu")
                yield run, run("cpu"), watch.drew
            except Exception:
                continue


def is_as_exact_as_the_cpu(run, got, want, tolerance):
    """Where terms cancel, both are far from float64, and so from each other."""

    def widen(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    assert_same(got, want, values=False)
    exact = observe(*tree_map_only(torch.Tensor, widen, run.args), "cpu")
    for ours, theirs, wide in zip(*map(tensors_in, (got, want, exact)), strict=True):
        error = 0
        if theirs.is_floating_point() and theirs.numel() > 0:
            error = (theirs - wide).abs().nan_to_num(0, 0).max().item()
        bound = {"rtol": tolerance, "atol": tolerance + 2 * error}
        if not torch.allclose(ours.cpu().to(wide.dtype), wide, **bound, equal_nan=True):
            return False
    return True


def check(info, dtype, count):
    """The samples share a graph, since each compilation takes a second or two."""
    calls = list(calls_of(info, dtype, count)) if info.supports_dtype(dtype, "cpu") else []
    if not calls:
        return 0
    op, given = info.op, [transplant(run.args[1:], "tenon") for run, _, _ in calls]
    torch._dynamo.reset()
    results = torch.compile(lambda: [op(*args, **kwargs) for args, kwargs in given])()
    initialised = "empty" not in info.name and not info.name.startswith("resize")
    for result, inputs, slopes, (run, want, drew) in zip(
        results, given, gradients_of_each(results, given), calls, strict=True
    ):
        if "batch_norm" in info.name and isinstance(result, tuple) and want[0][1].numel() == 0:
            # In evaluation, the statistics that nothing uses are empty only on the CPU.
            result = (result[0], *want[0][1:])
        got, tolerance = (result, inputs, slopes), TOLERANCES.get(dtype, 0)
        if matches_float64(info.name, run, got, want, tolerance):
            continue
        try:
            assert_same(got, want, values=initialised and not drew, tolerance=tolerance)
        except AssertionError:
            if not is_as_exact_as_the_cpu(run, got, want, tolerance):
                raise
    return len(calls)


def gradients_of_each(results, sources):
    slopes = iter(gradients(results, sources))
    wanted = [sum(t.requires_grad and t.is_leaf for t in tensors_in(each)) for each in sources]
    found = [list(itertools.islice(slopes, count)) for count in wanted]
    return [
        each
        if any(t.requires_grad and t.layout == torch.strided for t in tensors_in(result))
        else []
        for each, result in zip(found, results, strict=True)
    ]


def whole(dtype, count, share):
    return pytest.param(
        dtype, slice(share, None, 8), count, marks=pytest.mark.sweep, id=f"whole-{dtype}-{share}"
    )


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("dtype", "which", "count"),
    [
        pytest.param(torch.float32, slice(5, None, 60), 2, id="part"),
        *(
            whole(dtype, count, share)
            for dtype, count in ((torch.float32, 4), (torch.bfloat16, 2), (torch.int32, 2))
            for share in range(8)
        ),
    ],
)
def test_pytorchs_samples_match_the_cpu(dtype, which, count):
    from torch.testing._internal.common_methods_invocations import op_db

    compared, failures = 0, []
    for info in op_db[which]:
        torch.manual_seed(0)
        try:
            compared += check(info, dtype, count)
        except Exception as error:
            failures.append(f"{info.full_name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert compared >= len(op_db[which]) // 2
