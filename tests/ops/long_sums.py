"""A call of each operator that adds terms, forward or backward, with thousands of terms to a sum.

Inputs and upstream gradients are from 0.5 to 1.5, so that a sum in 16 bits soon stops growing.
"""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

aten = torch.ops.aten
N = 4096
SCALE = 1024  # A loss scale, without which a mean's gradient underflows in float16.
ROWS, COLUMNS, IMAGE, VOLUME = (3, N), (N, 3), (1, 2, 224, 224), (1, 2, 24, 24, 24)


@dataclasses.dataclass
class Case:
    function: Callable
    shapes: tuple
    roundings: int = 1
    """How many roundings' worth of error it may have, where CUDA too rounds between operators."""
    differentiable: bool = True


def case(function, *shapes, **options):
    return Case(function, shapes, **options)


def forward(function, *shapes, **options):
    return Case(function, shapes, differentiable=False, **options)


def ids(like, *shape, rows=3):
    """Indices that name only the first few rows."""
    return (torch.arange(torch.Size(shape).numel()) % rows).view(shape).to(like.device)


def channels_last(x):
    return x.contiguous(
        memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    )


def near_one(x):
    """Factors whose product stays in range."""
    return x.where(x < 0, 1 + 2**-7).where(x > 1, 1 - 2**-7).detach() + (x - x.detach())


def deterministically(function):
    def call(*inputs):
        torch.use_deterministic_algorithms(True)
        return function(*inputs)

    return call


def norm_with_statistics(x, weight, bias, training=True):
    """As FSDP2's mixed precision calls it: 16-bit parameters and float32 buffers."""
    wide = torch.promote_types(x.dtype, torch.float32)
    mean, var = (torch.ones(x.size(1), dtype=wide, device=x.device) for _ in range(2))
    return F.batch_norm(x, mean, var, weight, bias, training), mean, var


def with_weights(make, call):
    """Runs a module in eval mode, with fixed weights that both 16-bit dtypes hold."""

    def run(x):
        torch.manual_seed(1)
        module = make().eval().requires_grad_(False)
        for parameter in module.parameters():
            parameter.copy_((parameter * 256).round() / 256)
        return call(module.to(x), x)

    return run


def sparse_gradient(table):
    table = table.requires_grad_()
    (grad,) = torch.autograd.grad(F.embedding(ids(table, N), table, sparse=True).sum(), table)
    return (
        grad.coalesce().values(),
        grad.to_dense(),
        table.detach().clone().add_(grad, alpha=0.1),
        table.detach() + grad,
    )


def sparse_row(values):
    places = torch.stack([ids(values, N), torch.arange(N, device=values.device)])
    return torch.sparse_coo_tensor(places, values, (3, N))


REDUCTIONS = {
    name: case(function, shape)
    for stem, reduce in {
        "sum": torch.sum,
        "nansum": torch.nansum,
        "mean": torch.mean,
        "var": torch.var,
        "std": torch.std,
        "var_mean": lambda x, dim: torch.var_mean(x, dim)[0],
        "std_mean": lambda x, dim: torch.std_mean(x, dim)[1],
        "norm": lambda x, dim: aten.norm(x, 2, dim),
        "vector_norm 1": lambda x, dim: torch.linalg.vector_norm(x, 1, dim),
        "vector_norm 3": lambda x, dim: torch.linalg.vector_norm(x, 3, dim),
    }.items()
    for name, function, shape in [
        (f"{stem} of rows", lambda x, f=reduce: f(x, [1]), ROWS),
        (f"{stem} of columns", lambda x, f=reduce: f(x, [0]), COLUMNS),
        (f"{stem} of channels", lambda x, f=reduce: f(x, [0, 2]), (N // 2, 3, 2)),
    ]
}
# Most gradients are formulas of several operators, which start from a rounded mean or norm.
for _name, _case in REDUCTIONS.items():
    _case.roundings = 1 if _name.startswith(("sum", "nansum", "mean")) else 6

REDUCTIONS |= {
    "sum of all": case(torch.sum, (N, 8)),
    "mean of an image": case(torch.mean, IMAGE, roundings=2),
    "nanmean": case(lambda x: x.nanmean(0) * SCALE / 64, (100_000, 2), roundings=2),
    "sum into out": forward(lambda x: torch.sum(x, 0, out=x.new_empty(0)), COLUMNS),
    "prod": forward(lambda x: near_one(x).prod(1), ROWS),
    "prod to a dtype": forward(lambda x: near_one(x).double().prod(1, dtype=x.dtype), ROWS),
    "cumprod": forward(lambda x: near_one(x).cumprod(1), ROWS),
    "cumsum": case(lambda x: x.cumsum(0), COLUMNS),
    "logcumsumexp": forward(lambda x: x.logcumsumexp(1), ROWS),
    "logsumexp": forward(lambda x: x.logsumexp(1), (2, 128_256)),
    "trace": case(lambda x: x.expand(N, N).trace(), (N,), differentiable=False),
    "dist": forward(torch.dist, (N,), (N,), roundings=2),
    "foreach_norm": forward(lambda x, y: torch._foreach_norm([x, y], 1), ROWS, COLUMNS),
    "renorm": forward(lambda x: x.renorm(2, 0, 1), ROWS),
    "histc": forward(lambda x: x.histc(2, 0, 2), (N,)),
    "histogram": forward(lambda x: torch.histogram(x, 2, range=(0, 2))[0], (N,)),
    "histogramdd": forward(lambda x: torch.histogramdd(x, 2, range=[0, 2] * 3)[0], COLUMNS),
    "histogramdd with edges": forward(
        lambda x: torch.histogramdd(x, [torch.arange(3).to(x)] * 3)[0], COLUMNS
    ),
    "bincount": forward(lambda x: ids(x, N).bincount(x), (N,)),
    "segment_reduce": case(
        lambda x: torch.segment_reduce(x, "sum", lengths=ids(x, 2) * 2 + N // 2 - 1), (N,)
    ),
    "arange": forward(lambda x: torch.arange(0, 300, 0.1, out=x.new_empty(0)), (1,)),
    "linspace": forward(lambda x: torch.linspace(1, 300, N, out=x.new_empty(0)), (1,)),
    "fft": forward(
        lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x))) / 64, (2, 1024), roundings=8
    ),
    "broadcast gradient": case(torch.add, (N, 3), (3,)),
    "expand gradient": case(lambda x: x.expand(N, 2, 3), (2, 1)),
    "repeat gradient": case(lambda x: x.repeat(N, 1), (1, 3)),
    "as_strided gradient": case(lambda x: x.as_strided((N, 2, 2), (0, 1, 1)), (3,), roundings=2),
    "prelu": case(lambda x, slope: F.prelu(-x, slope), (N, 3), (3,), roundings=2),
}

PRODUCTS = {
    "mm": case(torch.mm, ROWS, COLUMNS),
    "mm gradients": case(torch.mm, (N, 5), (5, 3)),
    "mm of an odd length": case(torch.mm, (33, N + 1), (N + 1, 17)),
    "addmm": case(torch.addmm, (3,), ROWS, COLUMNS),
    "addmm with relu": forward(torch._addmm_activation, (3,), ROWS, COLUMNS),
    "linear": case(F.linear, (N, 5), (3, 5), (3,)),
    "bmm": case(torch.bmm, (2, *ROWS), (2, *COLUMNS)),
    "baddbmm": case(torch.baddbmm, (3,), (2, *ROWS), (2, *COLUMNS)),
    "addbmm": case(torch.addbmm, (3,), (N, 3, 2), (N, 2, 3)),
    "mv": case(torch.mv, ROWS, (N,)),
    "addmv of a transpose": case(lambda b, a, x: torch.addmv(b, a.T, x), (3,), COLUMNS, (N,)),
    "addr": case(torch.addr, (1,), (N,), (3,)),
    "dot": case(torch.dot, (N,), (N,)),
    "vdot": case(torch.vdot, (N,), (N,)),
    "bilinear": case(F.bilinear, (N, 2), (N, 2), (3, 2, 2)),
    "bilinear of many outputs": case(F.bilinear, (2, 2), (2, 2), (N, 2, 2)),
    "linear combination": forward(torch._compute_linear_combination, COLUMNS, ROWS),
    "cdist": case(lambda x, y: torch.cdist(x, y + 0, 1), (2, N), ROWS),
    "cdist gradients": case(lambda x, y: torch.cdist(x, y * 4, 1), (2, 3), COLUMNS),
    "cdist by products": case(lambda x, y: torch.cdist(x, y), (30, N), (30, N)),
    "matrix_exp": forward(lambda x: torch.linalg.matrix_exp(x / 256), (256, 256)),
    "pdist": case(lambda x: F.pdist(x, 1), ROWS),
    "sparse mm": forward(lambda x, y: torch.sparse.mm(sparse_row(x), y), (N,), COLUMNS),
    "sparse sum": forward(lambda x: torch.sparse.sum(sparse_row(x), 1).to_dense(), (N,)),
}

CONVOLUTIONS = {
    "conv1d": case(F.conv1d, (1, N, 3), (2, N, 2), (2,)),
    "conv2d": case(F.conv2d, (2, 2, 48, 48), (3, 2, 3, 3), (3,)),
    "conv2d of a long batch": case(F.conv2d, (N, 2, 2, 2), (2, 2, 1, 1), (2,)),
    "conv2d channels last": case(
        lambda x, w, b: F.conv2d(channels_last(x), w, b), (2, 2, 48, 48), (3, 2, 3, 3), (3,)
    ),
    "conv2d of a large batch": case(
        lambda x, w, b: F.conv2d(x, w, b, 2, 1), (64, 16, 16, 16), (16, 16, 3, 3), (16,)
    ),
    "conv2d depthwise": case(lambda x, w: F.conv2d(x, w, groups=2), IMAGE, (2, 1, 3, 3)),
    "conv2d dilated": case(
        lambda x, w, b: F.conv2d(x, w, b, dilation=2), (N, 1, 3, 3), (2, 1, 2, 2), (2,)
    ),
    "conv3d": case(F.conv3d, VOLUME, (2, 2, 2, 2, 2), (2,)),
    "conv_transpose2d": case(F.conv_transpose2d, (1, 1, 48, 48), (1, 1, 48, 48), (1,)),
    "conv_transpose3d": case(F.conv_transpose3d, (1, 1, 12, 12, 12), (1, 1, 12, 12, 12), (1,)),
    "conv_tbc": forward(torch.conv_tbc, (4, 2, N), (2, N, 2), (2,)),
    "conv_tbc of a wide kernel": forward(torch.conv_tbc, (N, 1, 2), (N, 2, 2), (2,)),
    "slow conv2d": case(lambda x, w: aten.thnn_conv2d(x, w, [1, 1]), (N, 2, 2, 2), (2, 2, 1, 1)),
    "slow conv3d": case(
        lambda x, w: aten.slow_conv3d(x, w, [1] * 3), (N, 2, 1, 1, 2), (2, 2, 1, 1, 1)
    ),
    "slow dilated conv2d": forward(
        lambda x, w: aten.slow_conv_dilated2d(x, w, [1] * 2), *[(2, N, 1, 1)] * 2
    ),
    "slow dilated conv3d": forward(
        lambda x, w: aten.slow_conv_dilated3d(x, w, [1] * 3), *[(2, N, 1, 1, 1)] * 2
    ),
    "slow transposed conv2d": forward(
        lambda x, w: aten.slow_conv_transpose2d(x, w, [48] * 2), *[(1, 1, 48, 48)] * 2
    ),
    "slow transposed conv3d": forward(
        lambda x, w: aten.slow_conv_transpose3d(x, w, [12] * 3), *[(1, 1, 12, 12, 12)] * 2
    ),
    "fold": case(lambda x: F.fold(x, (1, 2047), (1, 1024)), (1, 1024, 1024)),
    "unfold gradient": case(lambda x: x.unfold(0, 1024, 1), (2047,)),
    "im2col gradient": case(lambda x: F.unfold(x, (1, 1024)), (1, 1, 1, 2047)),
}


def lookups(rows):
    """Tables with more rows than there are tokens take another path."""
    table = (rows, 4)
    return {
        "embedding": case(lambda w: F.embedding(ids(w, 2, N), w, padding_idx=1), table),
        "embedding by frequency": case(
            lambda w: F.embedding(ids(w, N), w, scale_grad_by_freq=True), table
        ),
        "embedding_bag sum": case(lambda w: F.embedding_bag(ids(w, 2, N), w, mode="sum"), table),
        "embedding_bag mean": case(
            lambda w: F.embedding_bag(ids(w, 2, N), w, padding_idx=2), table
        ),
        "embedding_bag max": case(
            lambda w: F.embedding_bag(ids(w, N, 1).int(), w, mode="max"), table
        ),
        "embedding_bag unneeded gradient": forward(
            lambda w: F.embedding_bag(ids(w, 2, N), w), table
        ),
        "embedding_bag weighted": case(
            lambda w, s: F.embedding_bag(ids(w, 2, N), w, mode="sum", per_sample_weights=s),
            table,
            (2, N),
        ),
        "index": case(lambda w: w[ids(w, N) - 1], table),
        "index_select": case(lambda w: w.index_select(0, ids(w, N)), table),
        "index_add": case(
            lambda w, x: w.clone().index_add_(0, ids(w, N), x, alpha=2), table, (N, 4)
        ),
        "index_put": case(
            lambda w, x: w.index_put((ids(w, N),), x, accumulate=True), table, (N, 4)
        ),
    }


INDEXING = {
    **lookups(3),
    **{f"{name} in a large table": each for name, each in lookups(3 * N).items()},
    "embedding_bag dense gradient": forward(
        lambda g: aten._embedding_bag_dense_backward(
            g, ids(g, N), ids(g, N), ids(g, 3), ids(g, 3), 3, False, 0, None
        ),
        (3, 4),
    ),
    "embedding_bag of long rows": case(
        lambda w, s: F.embedding_bag(ids(w, 1, 3), w, mode="sum", per_sample_weights=s),
        ROWS,
        (1, 3),
    ),
    "embedding with max_norm": forward(
        lambda w: F.embedding(ids(w, 3), w.clone(), max_norm=1), ROWS
    ),
    "sparse embedding": forward(sparse_gradient, (3, 4)),
    "index of two dimensions": case(lambda x: x[ids(x, N), ids(x, N)], (3, 3)),
    "index_add of columns": case(lambda x, y: x.index_add(1, ids(x, N), y), (3, 3), ROWS),
    "index_reduce": forward(lambda x, y: x.index_reduce(0, ids(x, N), y, "mean"), (3, 3), COLUMNS),
    "gather": case(lambda x: x.gather(1, ids(x, *ROWS)), (3, 3)),
    "take": case(lambda x: x.take(ids(x, N)), (3,)),
    "put": case(lambda x, y: x.put(ids(x, N), y, accumulate=True), (3,), (N,)),
    "scatter_add": case(lambda x, y: x.scatter_add(1, ids(x, *ROWS), y), (3, 3), ROWS),
    "scatter that adds": forward(lambda x: x.scatter(0, ids(x, N), 1, reduce="add"), (3,)),
    "scatter_reduce sum": case(lambda x, y: x.scatter_reduce(0, ids(x, N), y, "sum"), (3,), (N,)),
    "scatter_reduce mean": forward(
        lambda x, y: x.scatter_reduce(0, ids(x, N), y, "mean"), (3,), (N,)
    ),
    "repeat_interleave": case(lambda x: x.repeat_interleave(ids(x, 3) + N), (3,)),
    "cummax": case(lambda x: x.cummax(1)[0], ROWS),
}
INDEXING |= {
    f"deterministic {name}": dataclasses.replace(
        INDEXING[name], function=deterministically(INDEXING[name].function)
    )
    for name in (
        "embedding",
        "embedding in a large table",
        "index",
        "index_select",
        "gather",
        "scatter_add",
    )
}

NORMS = {
    "layer_norm": case(lambda x, w, b: F.layer_norm(x, (N,), w, b), ROWS, (N,), (N,)),
    "layer_norm of many rows": case(
        lambda x, w, b: F.layer_norm(x, (8,), w, b), (N, 8), (8,), (8,)
    ),
    "rms_norm": case(lambda x, w: F.rms_norm(x, (N,), w), ROWS, (N,)),
    "rms_norm of many rows": case(lambda x, w: F.rms_norm(x, (8,), w), (N, 8), (8,)),
    "group_norm": case(lambda x, w, b: F.group_norm(x, 1, w, b), IMAGE, (2,), (2,)),
    "group_norm channels last": case(
        lambda x, w, b: F.group_norm(channels_last(x), 2, w, b), (N, 4, 2, 2), (4,), (4,)
    ),
    "instance_norm": case(F.instance_norm, IMAGE),
    "batch_norm": case(norm_with_statistics, IMAGE, (2,), (2,)),
    "batch_norm of features": case(norm_with_statistics, COLUMNS, (3,), (3,)),
    "batch_norm channels last": case(
        lambda x, w, b: norm_with_statistics(channels_last(x), w, b), (1, 2, 64, 64), (2,), (2,)
    ),
    "batch_norm of a view": case(
        lambda x, w, b: norm_with_statistics(x[..., ::2], w, b), (1, 2, 64, 128), (2,), (2,)
    ),
    "batch_norm in eval": case(
        lambda *all: norm_with_statistics(*all, training=False), IMAGE, (2,), (2,)
    ),
    "batch_norm without statistics": case(
        lambda x, w, b: aten._native_batch_norm_legit(x, w, b, True, 0.1, 1e-5)[0],
        COLUMNS,
        (3,),
        (3,),
    ),
    "batch_norm with update": case(
        lambda x, w, b: aten._batch_norm_with_update(
            x, w, b, w.detach().clone(), w.detach().clone(), 0.1, 1e-5
        )[0],
        COLUMNS,
        (3,),
        (3,),
    ),
    "batch_norm_update_stats": forward(
        lambda x: torch.batch_norm_update_stats(x, None, None, 0), COLUMNS
    ),
    "batch_norm_stats": forward(
        lambda x: torch.batch_norm_stats(x, 0) if x.is_tenon else (x.mean(0), 1 / x.std(0, False)),
        COLUMNS,
    ),
    "weight_norm": case(torch._weight_norm, ROWS, (3, 1)),
    "weight_norm of columns": case(lambda v, g: torch._weight_norm(v, g, 1), COLUMNS, (1, 3)),
}

# A softmax's gradient is a difference of like terms, made from the rounded result.
SOFTMAXES = {
    "softmax": case(lambda x: x.softmax(1), ROWS, roundings=3),
    "softmax of columns": case(lambda x: x.softmax(0), COLUMNS, roundings=3),
    "softmax of many rows": case(lambda x: x.softmax(1), (2, 100, 2000), roundings=3),
    "log_softmax": forward(lambda x: x.log_softmax(1), (3, 128_256)),
    "log_softmax of columns": forward(lambda x: x.log_softmax(0), (128_256, 3)),
    "log_softmax gradient": forward(
        lambda g, y: aten._log_softmax_backward_data(g, -8 * y, 1, g.dtype), (80, N), (80, N)
    ),
    "masked softmax": case(
        lambda x: torch._masked_softmax(x, ids(x, *ROWS) == 0, 1, 2), ROWS, roundings=3
    ),
    "attention": forward(F.scaled_dot_product_attention, (1, 2, 20, 8), *[(1, 2, N, 8)] * 2),
    "attention of many queries": case(
        lambda q, k, v: F.scaled_dot_product_attention(q.detach(), k.detach(), v),
        (1, 2, N, 8),
        *[(1, 2, 4, 8)] * 2,
    ),
    "multi-head attention": forward(
        with_weights(
            lambda: nn.MultiheadAttention(16, 2, batch_first=True), lambda m, x: m(x, x, x)[0]
        ),
        (1, 1024, 16),
    ),
    "encoder layer": forward(
        with_weights(
            lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), lambda m, x: m(x)
        ),
        (1, 1024, 16),
    ),
}


LOSSES = {
    f"{loss.__name__} {reduction}": case(
        lambda x, y, f=loss, r=reduction: (
            f(x / 2, y.detach() / 4, reduction=r) * (SCALE if r == "mean" else 1)
        ),
        (N,),
        (N,),
        roundings=roundings,
    )
    for loss, roundings in [
        (F.mse_loss, 1),
        (F.huber_loss, 1),
        (F.smooth_l1_loss, 1),
        (F.binary_cross_entropy, 1),
        (F.l1_loss, 2),
        (F.soft_margin_loss, 6),
        (F.binary_cross_entropy_with_logits, 4),
    ]
    for reduction in ("mean", "sum")
} | {
    "nll_loss": case(
        lambda x: F.nll_loss(x, ids(x, 100_000), ignore_index=1) * SCALE, (100_000, 3), roundings=2
    ),
    "nll_loss weighted": case(
        lambda x, w: F.nll_loss(x, ids(x, N), w.detach()), COLUMNS, (3,), roundings=2
    ),
    "nll_loss sum": case(lambda x: F.nll_loss(x, ids(x, N), reduction="sum"), COLUMNS),
    "nll_loss of images": case(
        lambda x: F.nll_loss(x, ids(x, 2, 224, 224)) * SCALE, (2, 3, 224, 224), roundings=2
    ),
    "cross_entropy of many rows": case(
        lambda x: F.cross_entropy(x, ids(x, 80_000)) * SCALE, (80_000, 4), roundings=4
    ),
    "cross_entropy of many classes": forward(
        lambda x: F.cross_entropy(x, ids(x, 3)), (3, 128_256), roundings=2
    ),
    "cross_entropy with smoothing": forward(
        lambda x: F.cross_entropy(x, ids(x, 3), label_smoothing=0.1), (3, 128_256), roundings=3
    ),
    "cross_entropy with smoothing of many rows": forward(
        lambda x: F.cross_entropy(x, ids(x, 32_768), label_smoothing=0.1), (32_768, 16), roundings=3
    ),
    "cross_entropy with probabilities": forward(
        lambda x, p: F.cross_entropy(x, p / 16), *[(32_768, 16)] * 2, roundings=3
    ),
    "multi_margin_loss": case(lambda x: F.multi_margin_loss(x, ids(x, 3)), ROWS),
    "multilabel_margin_loss": case(
        lambda x: F.multilabel_margin_loss(x, ids(x, *ROWS, rows=N).sub(5).neg().clamp_min(-1)),
        ROWS,
    ),
    "ctc_loss": case(
        lambda x: F.ctc_loss(-x / 16, ids(x, 1, 8, rows=2) + 1, [1024], [8], reduction="sum"),
        (1024, 1, 3),
        roundings=2,
    ),
}


def resize(mode, size, **options):
    return lambda x: F.interpolate(x, size, mode=mode, **options)


def sample(mode, dims):
    """Thousands of samples of the far corner, where an offset does not fit in 16 bits."""

    def call(image, grid):
        points = (
            (grid.detach() / 2).clamp_min(0.75).add(0.2421875).view(1, *[1] * (dims - 1), -1, dims)
        )
        return F.grid_sample(image, points, mode, align_corners=True)

    return call


IMAGES = {
    "avg_pool2d": case(lambda x: F.avg_pool2d(x, 112), IMAGE),
    "avg_pool2d overlapping": case(lambda x: F.avg_pool2d(channels_last(x), 48, 1), (1, 2, 95, 95)),
    "avg_pool3d": case(lambda x: F.avg_pool3d(x, 12, 1), VOLUME),
    "adaptive_avg_pool2d": case(lambda x: F.adaptive_avg_pool2d(x, 2), IMAGE),
    "adaptive_avg_pool2d growing": case(
        lambda x: F.adaptive_avg_pool2d(channels_last(x), 128), (1, 2, 2, 2)
    ),
    "adaptive_avg_pool3d": case(lambda x: F.adaptive_avg_pool3d(x, 2), VOLUME),
    "adaptive_avg_pool3d growing": case(lambda x: F.adaptive_avg_pool3d(x, 24), (1, 1, 2, 2, 2)),
    "adaptive_avg_pool into out": forward(
        lambda x: (
            aten.adaptive_avg_pool3d.out(x, [2] * 3, out=x.new_empty(0)),
            aten.adaptive_avg_pool2d.out(x[0, 0].flatten(1)[None], [2] * 2, out=x.new_empty(0)),
            aten.adaptive_avg_pool3d_backward.grad_input(
                x, x[..., :2, :2, :2], grad_input=x.new_empty(0)
            ),
        ),
        VOLUME,
    ),
    "max_pool2d": case(lambda x: F.max_pool2d(F.pad(x, [47] * 4), 48, 1), (1, 2, 1, 1)),
    "max_pool3d": case(lambda x: F.max_pool3d(F.pad(x, [11] * 6), 12, 1), (1, 2, 1, 1, 1)),
    "adaptive_max_pool2d": case(lambda x: F.adaptive_max_pool2d(x, 64), (1, 2, 1, 1)),
    "adaptive_max_pool3d": case(lambda x: F.adaptive_max_pool3d(x, 16), (1, 2, 1, 1, 1)),
    "fractional_max_pool2d": case(
        lambda x: F.fractional_max_pool2d(
            F.pad(x, [47] * 4), 48, 47, _random_samples=x.new_full((1, 1, 2), 0.5)
        ),
        (1, 1, 1, 1),
    ),
    "fractional_max_pool3d": case(
        lambda x: F.fractional_max_pool3d(
            F.pad(x, [11] * 6), 12, 11, _random_samples=x.new_full((1, 1, 3), 0.5)
        ),
        (1, 1, 1, 1, 1),
    ),
    **{
        f"{mode} pad in {dims}-D": case(
            lambda x, m=mode, p=pads: F.pad(x, p, m), (1, 2, *[side] * dims)
        )
        for mode, side, widths in [("replicate", 2, (N, 64, 16)), ("reflect", 8, (7, 7, 7))]
        for dims, width in enumerate(widths, 1)
        for pads in [[width] * 2 * dims]
    },
    **{
        f"{mode} growing in {dims}-D": case(resize(mode, side), (1, 2, *[2] * dims))
        for dims, side, linear in [
            (1, 2 * N, ["linear"]),
            (2, 224, ["bilinear", "bicubic"]),
            (3, 32, ["trilinear"]),
        ]
        for mode in ["nearest", "nearest-exact", *linear]
    },
    **{
        f"{mode} antialiased to {side}": case(resize(mode, side, antialias=True), shape)
        for mode in ["bilinear", "bicubic", *["lanczos"] * hasattr(aten, "_upsample_lanczos2d_aa")]
        for side, shape in [(2, IMAGE), (128, (1, 2, 2, 2))]
    },
    **{
        f"grid_sample {mode}": case(sample(mode, 2), IMAGE, (N, 2))
        for mode in ("bilinear", "nearest", "bicubic")
    },
    "grid_sample in 3-D": case(sample("bilinear", 3), (1, 1, 48, 48, 48), (N, 3)),
    "grid_sample of many channels": case(
        lambda x, grid: F.grid_sample(x, grid / 2, align_corners=False), (1, N, 2, 2), (1, 1, 2, 2)
    ),
}

if hasattr(aten, "linalg__powsum"):
    REDUCTIONS["powsum"] = forward(lambda x: aten.linalg__powsum(x, 2, [0]), COLUMNS)
if hasattr(F, "linear_cross_entropy"):
    LOSSES["linear_cross_entropy"] = forward(
        lambda x, w: F.linear_cross_entropy(
            x, w / 8, ids(x, 4), options=nn.LinearCrossEntropyOptions(batch_chunk_size=4)
        ),
        (4, 4),
        (128_256, 4),
        roundings=2,
    )

CASES = REDUCTIONS | PRODUCTS | CONVOLUTIONS | INDEXING | NORMS | SOFTMAXES | LOSSES | IMAGES
