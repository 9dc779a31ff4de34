import math
import struct

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import assert_matches

DRAWS = {
    "rand": lambda **given: torch.rand(50, device="tenon", **given),
    "randn": lambda **given: torch.randn(50, device="tenon", **given),
    "randint": lambda **given: torch.randint(1000, (50,), device="tenon", **given),
    "randperm": lambda **given: torch.randperm(50, device="tenon", **given),
    "multinomial": lambda **given: torch.ones(99, device="tenon").multinomial(50, **given),
    "bernoulli": lambda **given: torch.full((50,), 0.5, device="tenon").bernoulli(**given),
}


@pytest.mark.parametrize("name", DRAWS)
def test_state_resumes_mid_sequence_and_leaves_the_cpus_alone(name):
    draw, cpu_state = DRAWS[name], torch.get_rng_state()
    first = draw()
    state = torch.tenon.get_rng_state()
    second = draw()
    torch.tenon.set_rng_state(state)
    assert torch.equal(draw(), second)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.manual_seed(0)
    assert torch.equal(draw(), first)


@pytest.mark.parametrize("name", DRAWS)
def test_a_generator_of_ones_own_is_apart_from_the_default(name):
    before = torch.tenon.get_rng_state()
    drawn = DRAWS[name](generator=torch.Generator("tenon").manual_seed(7))
    assert torch.equal(torch.tenon.get_rng_state(), before)
    torch.tenon.manual_seed(7)
    assert torch.equal(DRAWS[name](), drawn)


def test_the_state_is_the_seed_and_then_the_offset():
    torch.tenon.manual_seed(2**63 + 5)
    torch.tenon.default_generators[0].set_offset(1 << 40)
    assert bytes(torch.tenon.get_rng_state().tolist()) == struct.pack("<QQ", 2**63 + 5, 1 << 40)
    assert torch.tenon.initial_seed() == 2**63 + 5


@pytest.mark.parametrize("name", ["rand", "randperm"])
def test_the_high_bits_of_seed_and_offset_matter(name):
    def draw(seed, offset):
        generator = torch.Generator("tenon").manual_seed(seed)
        generator.set_offset(offset)
        return tuple(DRAWS[name](generator=generator).tolist())

    assert len({draw(1, 0), draw(1 + 2**32, 0), draw(1, 2**34), draw(1, 4)}) == 4


def test_each_device_has_its_own_state():
    states = torch.tenon.get_rng_state_all()
    drawn = torch.rand(9, device="tenon:1")
    assert torch.equal(torch.tenon.get_rng_state(0), states[0])
    torch.tenon.set_rng_state_all(states)
    assert torch.equal(torch.rand(9, device="tenon:1"), drawn)


def test_bad_states_and_generators_are_named():
    before = torch.tenon.get_rng_state()
    with pytest.raises(RuntimeError, match="has 16 bytes, but got 5056"):
        torch.tenon.set_rng_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="multiple of 4, but got 3"):
        torch.tenon.set_rng_state(torch.tensor([9, 3]).view(torch.uint8))
    assert torch.equal(torch.tenon.get_rng_state(), before)
    for draw in DRAWS.values():
        with pytest.raises(RuntimeError, match="'tenon' device type for generator but found 'cpu'"):
            draw(generator=torch.Generator())
    with pytest.raises(RuntimeError, match="'cpu' device type for generator but found 'tenon'"):
        torch.rand(2, generator=torch.Generator("tenon"))


N = 20_000
CONTINUOUS = {
    "uniform": (lambda x: x.uniform_(-1, 3), torch.distributions.Uniform(-1.0, 3.0)),
    "normal": (lambda x: x.normal_(2, 3), torch.distributions.Normal(2.0, 3.0)),
    "exponential": (lambda x: x.exponential_(2), torch.distributions.Exponential(2.0)),
    "cauchy": (lambda x: x.cauchy_(1, 2), torch.distributions.Cauchy(1.0, 2.0)),
    "log_normal": (lambda x: x.log_normal_(0, 1), torch.distributions.LogNormal(0.0, 1.0)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_samples_follow_their_distribution(name, dtype):
    fill, distribution = CONTINUOUS[name]
    # Many short calls, so that correlation between calls shows as well.
    x = torch.cat([fill(torch.empty(N // 100, dtype=dtype, device="tenon")) for _ in range(100)])
    ranks = distribution.cdf(x.cpu())
    distance = (ranks.sort().values - torch.arange(N) / N).abs().max()
    assert distance < 1.95 / math.sqrt(N)  # Kolmogorov-Smirnov at p = 0.001
    for lag in (1, 4, N // 100):
        assert torch.corrcoef(torch.stack([ranks[lag:], ranks[:-lag]]))[0, 1].abs() < 4 / math.sqrt(
            N
        )


def test_dropout_keeps_its_share_and_draws_from_the_device():
    cpu_state = torch.get_rng_state()
    y = nn.functional.dropout(torch.ones(N, device="tenon"), 0.2).cpu()
    assert set(y.tolist()) == {0, 1.25}
    assert abs((y == 0).float().mean() - 0.2) < 4 * math.sqrt(0.16 / N)
    assert torch.equal(torch.get_rng_state(), cpu_state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_dropout_has_the_forward_mask(reentrant):
    x = torch.ones(400, device="tenon", requires_grad=True)
    y = checkpoint(nn.Dropout(0.5), x, use_reentrant=reentrant)
    torch.rand(7, device="tenon")
    y.sum().backward()
    assert 0 < y.count_nonzero() < 400
    assert_matches(x.grad, y.cpu())


def test_the_default_generators_are_a_tuple_that_compiled_code_can_count():
    generators = torch.tenon.default_generators
    assert type(generators) is tuple
    assert generators == torch.tenon.random.default_generators
    count = torch.compile(
        lambda x: x * len(torch.tenon.default_generators), backend="eager", fullgraph=True
    )
    assert count(torch.ones(())).item() == torch.tenon.device_count()
