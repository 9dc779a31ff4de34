"""Leads attention to the fused kernels where torch would do so only on CUDA."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch

from torch_tenon._name import DEVICE

from .._patch import Patch, Setting, Stock, Target

_subclass_kernel: list[torch.library.Library] = []


def _can_fuse(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: Any, grouped: bool
) -> bool:
    """Dynamo traces this, so it cannot ask the device's own chooser."""
    return (
        query.device.type == DEVICE
        and torch._C._get_flash_sdp_enabled()
        and not torch._C._are_functorch_transforms_active()
        and not any(each.is_nested or each.dim() != 4 for each in (query, key, value))
        and query.dtype == key.dtype == value.dtype
        and query.is_floating_point()
        # Tracing takes the logsumexp for float32.
        and not (query.dtype == torch.float64 and torch.compiler.is_compiling())
        and query.numel() > 0
        and key.numel() > 0
        and key.shape == value.shape
        and (query.size(2), key.size(2)) == (bias.seq_len_q, bias.seq_len_kv)
        and (query.size(0), query.size(3)) == (key.size(0), key.size(3))
        and (query.size(1) % key.size(1) == 0 if grouped else query.size(1) == key.size(1))
    )


def _draws_plainly(query: torch.Tensor) -> bool:
    """Called directly, the operator would give every shard of a DTensor the same dropout, and a
    selective checkpoint could skip its draw.
    """
    unwatched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() == 0
    return type(query) is torch.Tensor and unwatched


def _dispatch_causal_bias(
    stock: Stock,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    from torch.nn.attention.bias import CausalVariant

    if (
        attn_mask.variant == CausalVariant.LOWER_RIGHT
        and attn_mask.seq_len_q != attn_mask.seq_len_kv
        and not is_causal
        and (dropout_p == 0 or (0 < dropout_p < 1 and _draws_plainly(query)))
        and _can_fuse(query, key, value, attn_mask, enable_gqa)
    ):
        # This operator's causal mask is the lower right one.
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        out = flash(query, key, value, dropout_p, True, scale=scale)[0]
        return out.clone(memory_format=torch.contiguous_format) if dropout_p else out  # As math's
    return stock(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _attention_with_dropout(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    for operator, position in (
        (torch.ops.aten._scaled_dot_product_flash_attention.default, 3),
        (torch.ops.aten._scaled_dot_product_efficient_attention.default, 5),
    ):
        for node in graph.find_nodes(op="call_function", target=operator):
            p, *_ = node.args[position:] or (node.kwargs.get("dropout_p", 0),)
            if p != 0 and "val" in node.meta and node.meta["val"][0].device.type == DEVICE:
                yield node


def _seed_attention(stock: Stock, gm: Any) -> Any:
    """Gives attention the seed that the math backend's dropout would have had, in its turn."""
    from torch._inductor import config, inductor_prims

    nodes = list(_attention_with_dropout(gm.graph))
    if not nodes or config.fallback_random:
        return stock(gm)
    from torch_tenon._compile.portable import _target

    if _target.has_compiler():
        return stock(gm)
    for node in nodes:
        out = node.meta["val"][0]
        with gm.graph.inserting_before(node), out.fake_mode:
            seed = gm.graph.call_function(inductor_prims.seed, (out.device,))
            seed.meta["val"] = out.new_empty((), dtype=torch.int64)
        # These say that it lies in a checkpoint, which changes how some versions draw the seeds.
        seed.meta |= {
            tag: node.meta[tag] for tag in ("recompute", "ac_graph_id") if tag in node.meta
        }
        name = cast(Any, node.target).overloadpacket.__name__
        node.target = getattr(torch.ops.tenon, f"_seeded{name}").default
        node.args = (seed, *node.args)
    return len(nodes) + stock(gm)


def _merge_no_dropout(stock: Stock, fx_g: torch.fx.Graph, *args: Any, **kwargs: Any) -> Any:
    from torch._functorch import compile_utils

    listed = compile_utils.rand_ops
    nodes = _attention_with_dropout(fx_g)
    compile_utils.rand_ops = [*listed, *(cast(Any, node.target).overloadpacket for node in nodes)]
    try:
        return stock(fx_g, *args, **kwargs)
    finally:
        compile_utils.rand_ops = listed


def _with_copies(
    name: str, copies: tuple[str, ...], parameters: str, replacement: Stock
) -> tuple[Target, ...]:
    """A module that copies the function may still be waiting to, when the patch is applied."""
    return (
        Target((name,), parameters, replacement),
        Target(copies, parameters, replacement, optional=True),
    )


def _is_sharded_by_whole_heads(query: Any, key: Any, value: Any, bias: Any) -> bool:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    given = (query, key, value) if bias is None else (query, key, value, bias)
    if not all(isinstance(x, DTensor) and x.device_mesh == query.device_mesh for x in given):
        return False
    pieces = [1, 1]
    for size, placement in zip(query.device_mesh.shape, query.placements, strict=True):
        if placement not in (Replicate(), Shard(0), Shard(1)):
            return False
        if placement != Replicate():
            pieces[placement.dim] *= size
    return query.placements == key.placements == value.placements and all(
        key.size(dim) % count == 0 for dim, count in enumerate(pieces)
    )


def _shards_own_numbers(query: Any, scores: torch.Size) -> Any:
    """The region in which DTensor would run dropout on the scores."""
    from torch.distributed.tensor import _random
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    mesh = query.device_mesh
    if not _random._rng_tracker and _random.is_rng_supported_mesh(mesh):
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh)
    if not _random._rng_tracker:
        return contextlib.nullcontext()
    meta = TensorMeta(scores, torch._prims_common.make_contiguous_strides_for(scores), query.dtype)
    return _random._rng_tracker._distribute_region(DTensorSpec(mesh, query.placements, meta))


def _attend_subclass(
    query: Any, key: Any, value: Any, bias: Any, p: float, causal: bool, scale: float | None
) -> Any:
    if not _is_sharded_by_whole_heads(query, key, value, bias):
        math = torch.ops.aten._scaled_dot_product_attention_math
        return math(query, key, value, bias, p, causal, scale=scale, enable_gqa=True)[0]
    from torch.distributed.tensor import DTensor

    mesh, scores = query.device_mesh, torch.Size((*query.shape[:3], key.size(2)))
    if bias is not None:
        bias = bias[(None,) * (4 - bias.dim())].expand(*scores[:2], -1, -1)
        bias = bias.redistribute(mesh, query.placements).to_local()
    # The backend has been chosen, while a boolean mask could still be told from a floating one.
    fused = torch.ops.aten._scaled_dot_product_fused_attention_overrideable
    with _shards_own_numbers(query, scores):
        local = (each.to_local() for each in (query, key, value))
        out = fused(*local, bias, p, causal, scale=scale)[0]
    return DTensor.from_local(out, mesh, query.placements)


def _serve_subclasses() -> None:
    _subclass_kernel.append(torch.library.Library("tenon", "IMPL", "CompositeImplicitAutograd"))
    _subclass_kernel[-1].impl("_attend_subclass", _attend_subclass)


ROWS = (
    Patch(
        "causal_lower_right",
        "Off CUDA, attention with a `causal_lower_right` bias makes a mask of all the scores. The "
        "patch sends it to the fused kernel, which needs none and skips the hidden keys.",
        (
            Target(
                ("torch.nn.attention.bias:CausalBias._dispatch",),
                "query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa",
                _dispatch_causal_bias,
            ),
        ),
        checked_with="2.16",
    ),
    Patch(
        "compile_attention_dropout",
        "Inductor's C++ code draws random numbers of its own, but fused attention would draw from "
        "the generator. The patch makes it drop what the compiled math backend drops.",
        _with_copies(
            "torch._inductor.fx_passes.replace_random:replace_random_passes",
            ("torch._inductor.fx_passes.joint_graph:replace_random_passes",),
            "gm",
            _seed_attention,
        ),
    ),
    Patch(
        "compile_attention_twice",
        "A compiled graph merges two calls of fused attention on the same tensors, which then "
        "share their dropout. The patch keeps them apart.",
        _with_copies(
            "torch._functorch.compile_utils:fx_graph_cse",
            ("torch._functorch.partitioners:fx_graph_cse", "torch._inductor.freezing:fx_graph_cse"),
            "fx_g, ...",
            _merge_no_dropout,
        ),
    ),
    Patch(
        "dtensor_attention_dropout",
        "DTensor gives each shard its own dropout only in the math backend, which holds all the "
        "scores. The patch gives fused attention the same numbers.",
        setting=Setting(
            "the kernel of attention with dropout on tensor subclasses",
            _serve_subclasses,
            lambda: _subclass_kernel.pop()._destroy(),
        ),
    ),
)
