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
