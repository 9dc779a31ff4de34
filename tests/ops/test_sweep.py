"""PyTorch's own samples for operators, modules and optimizers, on the device against the CPU."""

import copy
import functools
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.ops.compare import (
    HAS_OWN_KERNELS,
    PORTABLE,
    TOLERANCES,
    OnCpu,
    assert_same,
    gradients,
    observe,
    tensors_in,
    transplant,
)
from torch_tenon import _C

pytestmark = pytest.mark.filterwarnings("ignore")

# The default run takes a slice of everything, and these, which between them reach every kernel.
ALWAYS = {
    *("add", "arange", "sum", "cumsum", "addmm", "softmax", "gather", "scatter_add", "randn"),
    *("nn.functional.scaled_dot_product_attention", "nn.functional.nll_loss"),
    *("nn.Conv2d", "nn.LayerNorm", "AdamW"),
}
# The CPU rounds x ** -0.5 twice in bfloat16, and this gradient is a difference of such terms.
LOOSER = {("nn.functional.normalize", torch.bfloat16): 0.1}
SORTS = {"sort", "argsort", "msort", "topk", "kthvalue"}
RETURN_STATISTICS = {
    "native_batch_norm",
    "native_group_norm",
    "native_layer_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
}


class DrawWatch(TorchDispatchMode):
    """Sees draws even in samples that restore the generator afterwards."""

    drew = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.drew |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        return op(*args, **(kwargs or {}))


class StableTies(TorchDispatchMode):
    """Has the CPU order equal elements as the portable kernels do. torch leaves that open."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name in ("sort", "topk", "kthvalue") and args[0].is_cpu and args[0].dim() > 0:
            names = (argument.name for argument in op._schema.arguments)
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            dim = given.get("dim", -1)
            descending = given.get("descending", given.get("largest", name == "topk"))
            order = args[0].argsort(stable=True, dim=dim, descending=descending)
            count = given.get("k", order.size(dim))
            first = count - 1 if name == "kthvalue" else 0
            results[1].copy_(order.narrow(dim, first, count - first).reshape(results[1].shape))
        return results


def with_stable_ties(function):
    def call(*args, **kwargs):
        with StableTies():
            return function(*args, **kwargs)

    return call


def matches_float64(name, run, got, want, tolerance):
    """The CPU's bfloat16 kernels are often the wrong side, and round a norm's statistics."""

    def widen(x):
        wide = x.dtype == torch.bfloat16
        return x.detach().double().requires_grad_(x.requires_grad) if wide else x

    if all(t.dtype != torch.bfloat16 for t in tensors_in(want)):
        return False
    statistics = {id(t) for t in tensors_in(got[0])[1:3] if name in RETURN_STATISTICS}
    try:
        exact = observe(*tree_map_only(torch.Tensor, widen, run.args), "cpu")
        for ours, narrow, wide in zip(*map(tensors_in, (got, want, exact)), strict=True):
            assert ours.dtype == (torch.float32 if id(ours) in statistics else narrow.dtype)
            assert_same(ours, wide.to(ours.dtype), tolerance=tolerance)
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def compare(name, run, tolerance, values):
    """`run(device)` gives the same on both, or in float64. False if the CPU cannot run it."""
    try:
        want = run("cpu")
    except Exception:
        return False
    got = run("tenon")
    if run.func is observe and matches_float64(name, run, got, want, tolerance):
        return True
    assert_same(got, want, values=False)
    try:
        assert_same(got, want, values=values, tolerance=tolerance)
    except AssertionError:
        with DrawWatch() as watch:
            run("cpu")
        if not watch.drew:
            raise
    return True


def with_out(function):
    """Calls `function` again, writing to strided tensors like its results."""

    def call(*args, **kwargs):
        results = function(*args, **kwargs)
        outs = [t.new_zeros(*t.shape, 2)[..., 0] for t in tensors_in(results)]
        function(*args, **kwargs, out=outs[0] if isinstance(results, torch.Tensor) else tuple(outs))
        if outs[0].is_cpu:  # Some of its kernels, such as gelu's, are wrong for a strided `out`.
            assert_same(outs, tensors_in(results))
        return outs

    return call


def operator_runs(info, dtype, count):
    if not info.supports_dtype(dtype, "cpu"):
        return
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    op = with_stable_ties(info.op) if PORTABLE and info.name in SORTS else info.op
    variants = [(op, differentiable)]
    variants += [(with_out(op), False)] * info.supports_out
    variants += [(info.inplace_variant, False)] * (info.inplace_variant is not None)
    for function, requires_grad in variants:
        samples = info.sample_inputs("cpu", dtype, requires_grad=requires_grad)
        for sample in itertools.islice(samples, count):
            args = (sample.input, *sample.args)
            if info.name == "tensor_split":  # No device may hold its indices.
                args = (sample.input, *map(OnCpu, sample.args))
            if all(t.layout == torch.strided for t in tensors_in((args, sample.kwargs))):
                yield functools.partial(observe, function, args, sample.kwargs)


def module_runs(info, dtype, count):
    def run(module, call, device):
        module = copy.deepcopy(module).to(device)
        args, kwargs = transplant((call.args, call.kwargs), device)
        results = module(*args, **kwargs)
        sources = args, kwargs, list(module.parameters())
        return results, gradients(results, sources), list(module.buffers())

    if dtype not in info.supported_dtypes("cpu") or info.is_lazy:
        return
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        samples = info.module_inputs_func(info, "cpu", dtype, True, training)
        for sample in samples[:count]:
            made = sample.constructor_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if sample.forward_input is not None:
                yield functools.partial(run, module, sample.forward_input)


def optimizer_runs(info, dtype, count):
    def run(options, device):
        weights = transplant(start, device)
        optimizer = info.optim_cls(weights, **copy.deepcopy(options))
        # The closure of LBFGS cannot be scaled.
        scaler = torch.amp.GradScaler(device, enabled=not info.step_requires_closure)

        def closure():
            optimizer.zero_grad()
            loss = sum((weight - 1).square().sum() for weight in weights)
            scaler.scale(loss).backward()
            return loss

        for _ in range(3):
            closure()
            scaler.step(optimizer, *[closure] * info.step_requires_closure)
            scaler.update()
        return weights

    if dtype != torch.float32 or info.only_supports_sparse_grads:
        return
    start = [torch.randn(shape, requires_grad=True) for shape in ((2, 3), (5, 1))]
    for sample in info.optim_inputs_func(device="cpu", dtype=dtype)[:count]:
        for choice in ({}, *({name: True} for name in info.supported_impls)):
            yield functools.partial(run, sample.kwargs | choice)


def subjects(every):
    """Names, each with a function that gives its runs."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

    for infos, runs in (
        (op_db, operator_runs),
        (module_db, module_runs),
        (optim_db, optimizer_runs),
    ):
        for index, info in enumerate(infos):
            name = getattr(info, "full_name", info.name)
            if index % every == 0 or name in ALWAYS:
                yield name, functools.partial(runs, info)


def whole(dtype):
    return pytest.param(dtype, 1, 6, marks=pytest.mark.sweep, id=f"whole-{dtype}")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("dtype", "every", "count"),
    [
        pytest.param(torch.float32, 12, 3, id="part"),
        *map(whole, [torch.float32, torch.bfloat16, torch.int64, torch.complex64]),
    ],
)
def test_pytorchs_samples_match_the_cpu(dtype, every, count):
    launches_before = _C.ops.kernel_launches()
    compared, failures = 0, []
    for name, runs in subjects(every):
        torch.manual_seed(0)
        samples = 24 if name in ALWAYS else count
        initialised = "empty" not in name and not name.startswith("resize")
        tolerance = LOOSER.get((name, dtype), TOLERANCES.get(dtype, 0))
        try:
            compared += sum(
                compare(name, run, tolerance, initialised) for run in runs(dtype, samples)
            )
        except Exception as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    assert compared > 300
    if HAS_OWN_KERNELS and dtype == torch.float32:
        launches = _C.ops.kernel_launches()
        unused = [kernel for kernel in launches if launches[kernel] == launches_before[kernel]]
        assert unused == ["scaled_matmul"]  # It takes only float8, which amp/test_float8.py has.


@pytest.mark.sweep
def test_the_dtypes_that_only_cuda_has_run():
    from torch.testing._internal.common_methods_invocations import op_db

    absent = ("jiterator", "_flash_attention_forward", "_efficient_attention_forward")
    ran = 0
    for info in op_db:
        if any(name in info.name for name in absent):
            continue
        for dtype in set(info.supported_dtypes("cuda")) - set(info.supported_dtypes("cpu")):
            inexact = dtype.is_floating_point or dtype.is_complex
            backward = inexact and dtype in info.supported_backward_dtypes("cuda")
            samples = info.sample_inputs(
                "cpu", dtype, requires_grad=backward and info.supports_autograd
            )
            for sample in itertools.islice(samples, 4):
                results = observe(info.op, (sample.input, *sample.args), sample.kwargs, "tenon")[0]
                assert all(result.is_tenon for result in tensors_in(results)), info.name
                ran += 1
    assert ran > 100
