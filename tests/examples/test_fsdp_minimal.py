"""The shortest FSDP script, against the same training in one process, in float64 on the CPU."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from examples import fsdp_minimal
from tests.support import DRIVERS, child_environment, once

pytestmark = once


def reference_losses(world):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(*sizes) for sizes in [(8, 64), (64, 64), (64, 1)]).double()
    optimizer = torch.optim.AdamW(layers.parameters(), lr=0.01)
    sources = [torch.Generator().manual_seed(1 + rank) for rank in range(world)]
    losses = {}
    for step in range(1, 101):
        x = torch.cat([torch.randn(32, 8, generator=source) for source in sources]).double()
        y = layers[2](F.gelu(layers[1](F.gelu(layers[0](x)))))
        loss = (y[:, 0] - x.sin().sum(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[step] = loss.item()
    return {step: losses[step] for step in [1, *range(10, 101, 10)]}


# Three ranks divide no parameter evenly.
@pytest.mark.parametrize(("driver", "world"), [("host", 3), ("sim3", 2)])
def test_it_trains_as_one_process_would_on_all_the_data(driver, world):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *torchrun, f"--nproc-per-node={world}", fsdp_minimal.__file__],
        env=child_environment(**DRIVERS[driver], TENON_STAGING="quiet"),
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert (done.returncode, done.stderr) == (0, "")
    got = {
        int(step): float(loss) for step, loss in re.findall(r"step +(\d+)  loss (.*)", done.stdout)
    }
    assert got == pytest.approx(reference_losses(world), abs=1e-4)
    assert got[100] < got[1] / 10
