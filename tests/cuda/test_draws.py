"""The driver was released with no compiler. A resumed run draws what it would have drawn then."""

import pytest
import torch

from tests.cuda.builds import EMULATED, needs_toolkit
from tests.support import DRIVERS, once, run_python

pytestmark = [once, needs_toolkit]

DRAW = """
    import struct, torch, torch_tenon
    import torch.nn.functional as F

    def noisy(x):
        return F.dropout(x, 0.5) + torch.rand_like(x) + torch.randint_like(x, 9) + F.dropout(x, 0.2)

    torch.tenon.set_rng_state(torch.tensor([*struct.pack("<QQ", 7, 400)], dtype=torch.uint8))
    x = torch.full((3000,), 0.5, device="tenon")
    drawn = [
        torch.randint(1000, (50,), device="tenon"),
        torch.randperm(50, device="tenon"),
        x.multinomial(5),
        x.bernoulli(),
        torch.normal(x, x),
        x.clone().exponential_(),
        torch.rand_like(x),
    ]
    if %s:
        drawn.append(torch.compile(noisy)(x))
    staged = [row.op for row in torch.tenon.op_stats() if row.route == "staged"]
    torch.save(([each.cpu() for each in drawn], torch.tenon.get_rng_state(), staged), %r)
"""


def draws(folder, compiled=False, **settings):
    run_python(DRAW % (compiled, str(folder / "drawn")), TENON_STAGING="quiet", **settings)
    return torch.load(folder / "drawn")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_it_draws_as_a_driver_of_abi_1_0_with_a_random_kernel(compiled, tmp_path):
    ours = draws(tmp_path, compiled, TENON_DRIVER=str(EMULATED))
    torch.testing.assert_close(ours[:2], draws(tmp_path, compiled, **DRIVERS["sim3"])[:2])


def test_a_setting_keeps_every_draw_on_the_gpu(tmp_path):
    *_, staged = draws(tmp_path, TENON_DRIVER=str(EMULATED), TENON_CUDA_DRAW_ON_GPU="1")
    assert staged == []
