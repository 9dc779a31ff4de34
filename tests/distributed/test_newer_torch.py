"""What only newer versions of torch have. tests/wheel/check_torch_versions.py runs these."""

import fractions
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist

from tests import ranks


def gather_single(rank, world, shape):
    output = torch.zeros(shape, device="tenon") if rank == 1 else None
    dist.gather_single(torch.arange(6.0, device="tenon").view(2, 3) + 6 * rank, output, dst=1)
    return output.flatten().tolist() if rank == 1 else None


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch lacks gather_single")
@pytest.mark.parametrize("driver", ["host", "sim3"])
@pytest.mark.parametrize("shape", [(4, 3), (2, 2, 3)])
def test_gather_single(driver, shape):
    assert ranks.run(gather_single, shape, driver=driver) == [None, list(range(12))]


def gather_weights(rank, world):
    found = [None] * world if rank == 0 else None
    dist.gather_object({"rank": rank}, found, weights_only=True)
    if rank == 0:
        with pytest.raises(pickle.UnpicklingError):
            dist.gather_object(fractions.Fraction(1, 2), [None] * world, weights_only=True)
    else:
        dist.gather_object(fractions.Fraction(1, 2), None, 0, None, None, True)
    return found


@pytest.mark.skipif(
    "weights_only" not in inspect.signature(dist.gather_object).parameters,
    reason="this torch's gather_object lacks weights_only",
)
def test_gather_object_honours_weights_only():
    assert ranks.run(gather_weights) == [[{"rank": 0}, {"rank": 1}], None]
