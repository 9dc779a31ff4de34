"""Fits a small network on the driver that TENON_DRIVER names, and on the CPU to compare."""

import torch

import torch_tenon  # noqa: F401


def train(device: str) -> float:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 32), torch.nn.LeakyReLU(), torch.nn.Linear(32, 1)]
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(64, 16).to(device)
    for _ in range(20):
        loss = (model(x) - x[:, :1]).square().mean()
        model.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            assert parameter.grad is not None
            parameter.data -= 0.1 * parameter.grad
    return loss.item()


torch.testing.assert_close(train("tenon"), train("cpu"), rtol=1e-4, atol=0)
