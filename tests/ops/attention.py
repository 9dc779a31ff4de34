"""Attention by its definition, and a call of each kind that takes another way to the kernel."""

import torch

KINDS = [
    "plain",
    "causal",
    "causal with more keys",
    "grouped",
    "grouped with a mask",
    "boolean mask",
    "mask for each head",
]


def attention_inputs(kind):
    """The query, key and value, and the options."""
    queries, keys = 20, 28 if "keys" in kind or "mask" in kind else 20
    query = torch.randn(2, 4, queries, 8)
    key, value = torch.randn(2, 2, 2 if "grouped" in kind else 4, keys, 8)
    options = {"is_causal": "causal" in kind, "enable_gqa": "grouped" in kind}
    if kind in ("boolean mask", "grouped with a mask"):
        options["attn_mask"] = (torch.rand(queries, keys) < 0.5).index_fill(
            1, torch.tensor(0), True
        )
    elif kind == "mask for each head":
        options["attn_mask"] = torch.randn(1, 4, 1, keys)
    return [query, key.clone(), value.clone()], options


def attend(query, key, value, attn_mask=None, is_causal=False, enable_gqa=False):
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = query @ key.mT / query.size(-1) ** 0.5
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        hides = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -torch.inf) if hides else scores + attn_mask
    return scores.softmax(-1) @ value


def band(queries, keys, left=-1, right=-1):
    """Which keys each query sees, around the diagonal that ends at the last key. -1 is no limit."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def attend_where(query, key, value, allowed, scale=None, factors=1):
    """The result and logsumexp for [..., H, L, E]. A query that sees nothing gets 0 and inf."""
    key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    blind = ~allowed.any(-1, keepdim=True)
    scores = scores.masked_fill(~(allowed | blind), -torch.inf)
    out = (scores.softmax(-1).masked_fill(blind, 0) * factors) @ value
    return out, scores.logsumexp(-1).masked_fill(blind[..., 0], torch.inf)


def with_gradients(function, inputs):
    """The result of `function`, and its gradients along a fixed direction."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    direction = torch.arange(out.numel()).view(out.shape) * 7 % 17 / 8 - 1  # Exact in 16 bits.
    return out, *torch.autograd.grad(out, inputs, direction.to(out.device, out.dtype))


def assert_all_close(got, want):
    """Within a few roundings of the largest value, at the precision of `got`."""
    for ours, exact in zip(got, want, strict=True):
        assert ours.device.type == "tenon"
        exact = exact.detach().cpu().double()
        # Zeros may be what is left of terms that cancel, and those are about 1.
        largest = exact.nan_to_num(posinf=0).abs().max().item() if exact.numel() else 0
        error = (3 if ours.itemsize == 2 else 100) * torch.finfo(ours.dtype).eps * (largest or 1)
        torch.testing.assert_close(ours.detach().cpu().double(), exact, rtol=0, atol=error)


def peak_memory(step):
    torch.tenon.synchronize()
    before = torch.tenon.memory_allocated()
    torch.tenon.reset_peak_memory_stats()
    step()
    return torch.tenon.max_memory_allocated() - before
