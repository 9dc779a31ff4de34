"""Times a bfloat16 transformer's training step on one device, and prints the result as JSON."""

import argparse
import json
import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

WARM_UP, TIMED = 3, 10


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, words: int) -> None:
        super().__init__()
        self.heads = heads
        self.embedding = nn.Embedding(words, width)
        self.attentions = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in range(layers)
        )
        self.mixes = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words, bias=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens[:, :-1])
        for attention, mix, mlp in zip(self.attentions, self.mixes, self.mlps, strict=True):
            thirds = attention(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
            q, k, v = (each.transpose(1, 2) for each in thirds)
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + mix(attended.transpose(1, 2).flatten(2))
            x = x + mlp(x)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--tiny", action="store_true", help="only to try this script")
    args = parser.parse_args()
    if args.device == "tenon":
        import torch_tenon  # noqa: F401

    torch.manual_seed(0)
    width, layers, heads, words, batch, length = (
        (32, 1, 2, 64, 2, 16) if args.tiny else (2048, 8, 16, 32768, 4, 2048)
    )
    model = Transformer(width, layers, heads, words).to(args.device, torch.bfloat16)
    tokens = torch.randint(words, (batch, length + 1)).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    losses, seconds = [], []
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # It follows the whole step on the stream.
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": statistics.median(seconds[WARM_UP:]), "losses": losses}))


if __name__ == "__main__":
    main()
