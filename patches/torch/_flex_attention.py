"""Lets `flex_attention` reach the device's kernels, which are in `torch_tenon._compile.flex`."""

import torch

from .._patch import Patch, Stock, Target


def _validate_device(
    stock: Stock, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> None:
    if query.device.type != "tenon":
        stock(query, key, value)


ROWS = (
    Patch(
        "flex_attention",
        "Older versions of torch's `flex_attention` refuse every device that is not on their "
        "list. The patch lets Tenon's tensors through.",
        (
            Target(
                ("torch.nn.attention.flex_attention:_validate_device",),
                "query, key, value",
                _validate_device,
            ),
        ),
        checked_with="2.16",
    ),
)
