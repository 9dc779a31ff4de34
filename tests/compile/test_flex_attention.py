"""flex_attention against plain operators in float64. Each driver has one process for all tests."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from tests import ranks
from tests.portable.opencl import needs_pocl
from tests.support import once

pytestmark = [once, pytest.mark.timeout(900)]

STATISTICS = flex.AuxRequest(lse=True, max_scores=True)
# Relative to the largest value of a result.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def _serve(rank, world, body, args):
    warnings.filterwarnings("ignore", "flex_attention called without|.*operator by operator")
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    return body(*args)


def on(driver, body, *args):
    return ranks.run(_serve, body, args, world=1, driver=driver, timeout=800, backend=None)[0]


def runs(*rows, default):
    """Each row on each driver. Those for which `default(driver, *row)` is false are sweeps."""
    return [
        pytest.param(
            driver,
            *row,
            marks=[needs_pocl] * (driver == "opencl")
            + [pytest.mark.sweep] * (not default(driver, *row)),
        )
        for driver in ("host", "sim3", "opencl")
        for row in rows
    ]


def reference(query, key, value, score_mod=None, mask_mod=None, scale=None):
    """The result, logsumexp and largest scores. The functions get whole grids of indices."""
    key, value = (t.repeat_interleave(query.size(1) // key.size(1), 1) for t in (key, value))
    scores = query @ key.mT * (query.size(3) ** -0.5 if scale is None else scale)
    places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    kept = mask_mod(*places) if mask_mod else torch.ones_like(scores, dtype=torch.bool)
    if score_mod:  # It sees only the scores that are kept.
        modified = score_mod(scores[kept], *(each[kept] for each in places))
        scores = scores.masked_scatter(kept, modified.double())
    scores = scores.masked_fill(~kept, -math.inf)
    empty = scores.isneginf().all(3)
    finite = scores.masked_fill(empty[..., None], 0)
    out = (finite.softmax(3) @ value).masked_fill(empty[..., None], 0)
    return out, finite.logsumexp(3).masked_fill(empty, -math.inf), scores.detach().amax(3)


def assert_close(got, want, tolerance, name="result"):
    assert got.device.type == "tenon"
    size = want.detach().nan_to_num(0, 0, 0).abs().max().clamp(min=0.1).item()
    torch.testing.assert_close(
        got.detach().cpu().double(),
        want.detach(),
        rtol=0,
        atol=tolerance * size,
        msg=lambda text: f"{name}: {text}",
    )


def twins(tensor, dtype=None, learned=True):
    """On the device, and with the same values in float64 on the CPU."""
    if not tensor.is_floating_point():
        return tensor.to("tenon"), tensor
    tensor = tensor.to(dtype or tensor.dtype)
    pair = tensor.to("tenon"), tensor.to(torch.float64, copy=True)
    return tuple(each.requires_grad_(learned) for each in pair)


def causal(b, h, q, k):
    return q >= k


@dataclasses.dataclass(frozen=True)
class Case:
    score: Callable | None = None
    """It takes the captured tensors after its usual arguments, as `mask` does."""
    mask: Callable | None = causal
    learned: tuple = ()
    """The shapes of the tensors that `score` captures."""
    given: Callable = tuple
    """Makes those that `mask` captures."""
    batch: int = 2
    heads: int = 2
    queries: int = 40
    keys: int = 40
    key_batch: int | None = None
    key_heads: int | None = None
    head_size: int = 8
    value_size: int = 8
    block: int | tuple = 16
    mask_varies: str = ""
    dtype: torch.dtype = torch.float32
    scale: float | None = None
    layout: Callable = lambda tensor: tensor
    statistics: bool = False


def documents(length, *starts):
    return torch.bucketize(torch.arange(length), torch.tensor(starts), right=True)


def in_document(b, h, q, k, document):
    return (q >= k) & (document[q] == document[k])


def by_token(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def with_gaps(tensor):
    return torch.stack([tensor, tensor], 4)[..., 1]


def in_place(s, b, h, q, k):
    s = s * 2
    s += (q - k) / 10
    return s.clamp(-2, 2)


def table(s, b, h, q, k):
    return s * torch.tensor([0.5, 1.0, 2.0], device=s.device)[(q + k) % 3]


def row_of_table(s, b, h, q, k, rows):
    return s + (rows[q] * rows[k]).sum(-1)


def chained(s, b, h, q, k, bias):
    if s.dim():  # The reference's grids.
        return s + bias[h, q, k]
    return s + bias[h][q][k]


def embedded(s, b, h, q, k, weight):
    return s + torch.nn.functional.embedding((q - k).clamp(0, 6), weight).sum(-1)


def pick_from_row(s, b, h, q, k, rows):
    if s.dim():
        return s + (rows[k] * s[:, None]).tanh().gather(1, q[:, None] % 3)[:, 0]
    return s + (rows[k] * s).tanh()[q % 3]


CASES = {
    "plain": Case(mask=None),
    "causal": Case(),
    "everything": Case(
        lambda s, b, h, q, k, slopes, bias: (s + slopes[h] * (k - q) / 8).tanh() + bias[h, q - k],
        lambda b, h, q, k, document: (q > k) & (document[b, q] == document[b, k]),
        learned=((4,), (4, 75)),
        given=lambda: [torch.stack([documents(75, 20, 50), documents(75, 33)])],
        heads=4,
        key_heads=2,
        queries=75,
        keys=75,
        value_size=12,
        mask_varies="b",
        layout=by_token,
        statistics=True,
    ),
    "documents": Case(mask=in_document, given=lambda: [documents(40, 7, 32)]),
    "soft_cap": Case(lambda s, b, h, q, k: 2 * torch.tanh(s / 2), scale=1.5),
    "in_place": Case(in_place),
    "constant_table": Case(table),
    "masks_by_score": Case(lambda s, b, h, q, k: torch.where(q > k, s, -math.inf), None),
    "undefined_where_masked": Case(lambda s, b, h, q, k: s * (q - k + 1).sqrt()),
    "bias_of_each_score": Case(
        lambda s, b, h, q, k, t: s + t[b, h, q, k], learned=((2, 2, 40, 40),)
    ),
    "bias_used_twice": Case(lambda s, b, h, q, k, t: s * t[q] + t[k] * t[0], learned=((40,),)),
    "bias_chained": Case(chained, learned=((2, 40, 40),)),
    "bias_transformed": Case(
        lambda s, b, h, q, k, t: s + (t.T * 2).tanh()[k, h], learned=((2, 40),)
    ),
    "bias_as_wide_as_the_window": Case(
        lambda s, b, h, q, k, t: s + t[q - k],
        lambda b, h, q, k: (q >= k) & (q - k < 5),
        learned=((5,),),
    ),
    "bias_from_the_end": Case(lambda s, b, h, q, k, t: s + t[k - q], None, learned=((79,),)),
    "temperature": Case(lambda s, b, h, q, k, t: s * t.sigmoid(), learned=((),)),
    "row_of_table": Case(row_of_table, learned=((40, 3),)),
    "embedded": Case(embedded, learned=((7, 2),)),
    "pick_from_row": Case(pick_from_row, learned=((40, 3),)),
    "empty_rows": Case(mask=lambda b, h, q, k: (q > k + 20) & (q % 3 > 0), statistics=True),
    "all_masked": Case(
        lambda s, b, h, q, k, t: s + t[q], lambda b, h, q, k: q < 0, ((40,),), statistics=True
    ),
    "scattered_blocks": Case(
        lambda s, b, h, q, k, t: s + t[k],
        lambda b, h, q, k: (q // 4 + k // 4) % 3 == 0,
        learned=((40,),),
        block=4,
    ),
    "mask_of_each_head": Case(
        mask=lambda b, h, q, k: (q - k).abs() < 9 * h + 5 * b,
        heads=4,
        key_heads=2,
        mask_varies="bh",
    ),
    "one_key_head": Case(lambda s, b, h, q, k: s + h * k / 40, heads=3, key_heads=1),
    "one_key_batch": Case(batch=3, key_batch=1, mask_varies="b", layout=by_token),
    "blocks_of_one": Case(queries=9, keys=7, block=1),
    "oblong_blocks": Case(queries=33, keys=50, block=(8, 24)),
    "block_past_the_end": Case(block=128),
    "gaps": Case(layout=with_gaps),
    "transposed": Case(layout=lambda t: t.mT.contiguous().mT),
    "heads_first": Case(layout=lambda t: t.transpose(0, 1).contiguous().transpose(0, 1)),
    "decoding": Case(
        mask=lambda b, h, q, k, ends: k < ends[b],
        given=lambda: [torch.tensor([70, 3])],
        heads=4,
        key_heads=2,
        queries=1,
        keys=100,
        mask_varies="b",
    ),
    "one_of_each": Case(batch=1, heads=1, queries=1, keys=1, head_size=1, value_size=1),
    **{
        name: Case(
            # In 16 bits, 1000 would swallow the score.
            lambda s, b, h, q, k, t: (s + 1000).abs() + t[h, k] - 1000 + 0.3 * s.tanh(),
            learned=((2, 40),),
            dtype=getattr(torch, name),
            statistics=True,
        )
        for name in ("bfloat16", "float16", "float64")
    },
    "float64_alone": Case(lambda s, b, h, q, k: s.tanh() * 0.3, dtype=torch.float64),
    "several_tiles_in_a_row": Case(
        lambda s, b, h, q, k, t: s + t[h] * k / 500,
        lambda b, h, q, k: (k >= 1100 * (q % 2)) & (k // 128 != 12),
        learned=((8,),),
        batch=1,
        heads=8,
        key_heads=4,
        queries=130,
        keys=2500,
        block=128,
        statistics=True,
    ),
    "long_documents": Case(
        lambda s, b, h, q, k, bias: s + bias[h, (q - k).clamp(max=127)],
        in_document,
        learned=((4, 128),),
        given=lambda: [documents(2000, 300, 1700)],
        batch=1,
        heads=4,
        key_heads=2,
        queries=2000,
        keys=2000,
        head_size=64,
        value_size=64,
        block=128,
        layout=by_token,
    ),
    "long_bfloat16": Case(
        queries=1500, keys=1500, head_size=64, value_size=32, block=128, dtype=torch.bfloat16
    ),
}


def _closed(function, tensors, arguments):
    """A function with just the usual arguments, by whose number torch tells the two kinds apart."""
    if function is None:
        return None
    if arguments == 4:
        return lambda b, h, q, k: function(b, h, q, k, *tensors)
    return lambda s, b, h, q, k: function(s, b, h, q, k, *tensors)


def compare(case, attend):
    """Trains for one step with `attend`, which takes the arguments of `flex_attention`."""
    of_keys = case.key_batch or case.batch, case.key_heads or case.heads, case.keys
    shapes = [(case.batch, case.heads, case.queries, case.head_size)]
    shapes += [(*of_keys, case.head_size), (*of_keys, case.value_size), *case.learned]
    ours, theirs = zip(*(twins(torch.randn(shape), case.dtype) for shape in shapes), strict=True)
    given = case.given()
    mask_mod = _closed(case.mask, [each.to("tenon") for each in given], 4)
    sizes = [n if c in case.mask_varies else None for c, n in zip("bh", shapes[0], strict=False)]
    block_mask = mask_mod and flex.create_block_mask(
        mask_mod, *sizes, case.queries, case.keys, "tenon", case.block
    )
    out, statistics = attend(
        *map(case.layout, ours[:3]),
        _closed(case.score, ours[3:], 5),
        block_mask,
        case.scale,
        enable_gqa=case.key_heads is not None,
        return_aux=STATISTICS if case.statistics else flex.AuxRequest(),
    )
    functions = _closed(case.score, theirs[3:], 5), _closed(case.mask, given, 4)
    want = reference(*theirs[:3], *functions, case.scale)
    tolerance = TOLERANCE[case.dtype]
    assert out.dtype == case.dtype
    assert_close(out, want[0], tolerance)
    pairs = [(out, want[0])]
    if case.statistics:
        for got, wanted in zip(statistics, want[1:], strict=True):
            assert_close(got, wanted, max(TOLERANCE[got.dtype], min(tolerance, 1e-4)), "statistics")
        pairs.append((statistics.lse, want[1]))
        # Inductor's logsumexp is float32 for every dtype, and so is its gradient.
        tolerance = max(tolerance, TOLERANCE[statistics.lse.dtype])
    weights = [torch.randn(got.shape).to(got.dtype) for got, _ in pairs]
    got = torch.autograd.grad([p[0] for p in pairs], ours, [w.to("tenon") for w in weights])
    want = torch.autograd.grad([p[1] for p in pairs], theirs, [w.double() for w in weights])
    for place, pair in enumerate(zip(got, want, strict=True)):
        assert_close(*pair, tolerance, f"gradient {place}")


def trains(name, how):
    compiled = torch.compile(flex.flex_attention, fullgraph=True)
    torch.tenon.reset_op_stats()
    compare(CASES[name], compiled if how == "compiled" else flex.flex_attention)
    return {row.op.split(".")[0].removeprefix("aten::") for row in torch.tenon.op_stats()}


def _is_default(driver, how, name):
    if how == "compiled":
        return name == "everything"
    return driver == "host" and not name.startswith("long")


@pytest.mark.parametrize(
    ("driver", "how", "name"),
    runs(*((how, name) for how in ("eager", "compiled") for name in CASES), default=_is_default),
)
def test_results_and_gradients(driver, how, name):
    operators = on(driver, trains, name, how)
    assert ("bmm" in operators) == (name != "all_masked")
    if how == "compiled" and driver != "sim3" and name != "embedded":
        assert not {"exp", "maximum"} & operators  # So the softmax was fused.
