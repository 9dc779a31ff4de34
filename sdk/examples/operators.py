"""The gradients of the operators in operators.c. It belongs in the driver's Python package."""

from typing import Any

import torch


def _save_input(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[0])


def _square_backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    (x,) = ctx.saved_tensors
    return 2 * x * grad


def _cube_backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    (x,) = ctx.saved_tensors
    return 3 * torch.ops.mychip.square(x) * grad


torch.library.register_autograd("mychip::square", _square_backward, setup_context=_save_input)
torch.library.register_autograd("mychip::cube", _cube_backward, setup_context=_save_input)


def _save_positions(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(output[1])


def _above_backward(ctx: Any, grad: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, None]:
    (positions,) = ctx.saved_tensors
    return grad.new_zeros(ctx.shape.numel()).scatter(0, positions, grad).view(ctx.shape), None


torch.library.register_autograd("mychip::above", _above_backward, setup_context=_save_positions)
