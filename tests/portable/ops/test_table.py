"""What holds for all the portable adapters: their names, `out=`, autocast and devices."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import assert_like_cpu, needs_compiler
from tests.portable.ops.cases import (
    assert_near,
    check,
    leaf,
    names_of,
    on_the_device,
    real,
    whole,
)
from torch_tenon import _C

pytestmark = needs_compiler

# Each has a file of tests, which checks that it leaves no operator out.
SUBJECTS = {
    *("Distances", "Elementwise", "Embeddings", "Factories", "Indexing", "Lists of tensors"),
    *("Losses", "Masks", "Moving elements", "Normalisation", "Padding and resampling", "Pooling"),
    *("Products", "Random numbers", "Reductions and scans", "Sorting and searching"),
}


def test_every_listed_name_is_an_operator_of_the_device():
    listed = _C.ops.portable_operators()
    assert set(listed) == SUBJECTS
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
    known = {name for op in registered for name in names_of(op)}
    unknown = {name for names in listed.values() for name in names} - known
    # Older versions of torch lack it.
    assert unknown == (set() if hasattr(torch, "_foreach_clone") else {"_foreach_clone"})


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x, out: torch.cumprod(x, 0, out=out), (real(3, 4), real(0))),
        (lambda x, out: torch.cumprod(x, 0, out=out), (real(3, 4), real(4, 6).mT[::2])),
        (lambda x, out: torch.cumprod(x, 0, out=out), (real(3, 4), real(4).expand(3, 4))),
        (lambda x: torch.cumprod(x, 0, out=x), (real(3, 4),)),
        (lambda x, i: torch.take(x, i, out=i), (whole(0, 9, 3), whole(0, 3, 2))),
        (lambda x, out: torch.nonzero(x, out=out), (real(3), real(0))),
        (lambda x, out: torch.topk(x, 2, out=(out, out.long())), (real(3, 4), real(0))),
    ],
)
def test_out_is_written_or_refused_as_on_the_cpu(function, args):
    assert_like_cpu(function, *args)


def test_autocast_leaves_the_parts_of_an_operator_alone():
    table = real(4, 4).bfloat16().to("tenon")
    with torch.autocast("tenon", torch.bfloat16):
        assert table.trace().dtype == torch.bfloat16
        rows = F.embedding(torch.arange(4, device="tenon"), table, max_norm=0.5)
    assert_near(rows.float().norm(dim=1).bfloat16(), torch.full((4,), 0.5), roundings=2)


def test_deterministic_mode_keeps_scatters_on_the_device():
    torch.use_deterministic_algorithms(True)
    try:
        check(torch.scatter_reduce, real(3), 0, whole(0, 3, 50), real(50), "mean")
        check(F.interpolate, leaf(1, 2, 3, 4), 5, mode="bilinear")
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_lazy_clone_is_copied_before_it_is_written():
    x = torch.ones(3, device="tenon")
    clones = [x._lazy_clone() for _ in range(3)]
    clones[0].erfc_()
    clones[1].index_fill_(0, torch.arange(3, device="tenon"), 2)
    torch._foreach_add_(clones[2:], [x])
    assert [each[0].item() for each in (x, *clones)] == pytest.approx([1, 0.1572992, 2, 2])


def test_a_call_on_a_device_that_is_not_current():
    x, offset = real(3, 5), torch.tenon.default_generators[0].get_offset()
    there = x.to("tenon:1")
    with on_the_device():
        results = [there.erf(), there.sort().values, there[there > 0], *torch._foreach_exp([there])]
        drawn = there.abs().multinomial(2)
    assert {each.device for each in (*results, drawn)} == {there.device}
    assert torch.tenon.default_generators[0].get_offset() == offset
    for got, want in zip(results, (x.erf(), x.sort().values, x[x > 0], x.exp()), strict=True):
        assert_near(got, want)
