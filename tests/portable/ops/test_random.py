"""Random numbers: their distributions, and the positions of the generator that they take."""

import pytest
import torch

from tests.ops.compare import needs_compiler
from tests.portable.ops.cases import (
    INF,
    NAN,
    assert_covers,
    on_the_device,
    raises_by_the_next_wait,
)

pytestmark = needs_compiler

COUNT = 20_000
D = torch.distributions


def normal_of(mean, deviation):
    def draw(x, **options):
        args = (
            x.fill_(0).add(v) if is_tensor else v
            for v, is_tensor in ((1.0, mean), (2.0, deviation))
        )
        return x.copy_(torch.normal(*args, **options))

    return draw


def filled(method, *args):
    return lambda x, **options: getattr(x, method)(*args, **options)


def between(low, high):
    return lambda x: (x - low + 1) / (high - low)


def coin(x):
    return torch.where(x == 0, 0.7, 1)


# For each operator: a function that fills a tensor, and the probability of a value up to each x.
FILLS = {
    "random_": (filled("random_"), between(0, 2**24 + 1)),
    "random_.to": (filled("random_", 7), between(0, 7)),
    "random_.from": (filled("random_", -3, 1000), between(-3, 1000)),
    "exponential_": (filled("exponential_", 2.5), D.Exponential(2.5).cdf),
    "geometric_": (filled("geometric_", 0.2), lambda x: 1 - 0.8**x),
    "cauchy_": (filled("cauchy_", 1, 2), D.Cauchy(1, 2).cdf),
    "log_normal_": (filled("log_normal_", 1, 0.5), D.LogNormal(1, 0.5).cdf),
    "bernoulli": (lambda x, **options: x.copy_(x.fill_(0.3).bernoulli(**options)), coin),
    "bernoulli_.Tensor": (lambda x, **options: x.bernoulli_(x.new_full((), 0.3), **options), coin),
    "normal.Tensor_Tensor": (normal_of(True, True), D.Normal(1, 2).cdf),
    "normal.Tensor_float": (normal_of(True, False), D.Normal(1, 2).cdf),
    "normal.float_Tensor": (normal_of(False, True), D.Normal(1, 2).cdf),
}


def empty(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype, device="tenon")


def assert_follows(sample, cdf):
    """Kolmogorov's test, which a right sample fails for one seed in a million."""
    values, counts = sample.cpu().double().unique(return_counts=True)
    gap = counts.cumsum(0) / sample.numel() - cdf(values)
    assert gap.abs().max() < 2.7 / sample.numel() ** 0.5


def test_every_operator_has_a_test():
    assert_covers(
        "Random numbers", [], but=" ".join([*FILLS, "randperm.generator_out multinomial"])
    )


@pytest.mark.parametrize("name", FILLS)
def test_a_fill_has_its_distribution(name):
    fill, cdf = FILLS[name]
    with on_the_device(name):
        sample = fill(empty(COUNT))
    assert_follows(sample, cdf)


@pytest.mark.parametrize("name", FILLS)
def test_each_element_takes_one_position(name):
    """Sharded draws rely on it. It also shows that a seed repeats, whatever the layout."""
    fill, generator = FILLS[name][0], torch.Generator("tenon")
    default_offset = torch.tenon.default_generators[0].get_offset()
    together = fill(empty(8, 6).mT, generator=generator.manual_seed(5))
    assert generator.get_offset() == 48
    generator.manual_seed(5)
    pieces = [fill(empty(3, 8), generator=generator) for _ in range(2)]
    assert torch.equal(together, torch.cat(pieces))
    assert not torch.equal(*pieces)
    assert torch.tenon.default_generators[0].get_offset() == default_offset


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.bfloat16], ids=str)
def test_integers_reach_both_ends_of_a_small_dtype(dtype):
    top = {torch.bool: 1, torch.uint8: 255, torch.int8: 127, torch.bfloat16: 256}[dtype]
    sample = torch.cat([empty(2000, dtype=dtype).random_().cpu() for _ in range(4)])
    assert sample.long().unique().tolist() == [*range(top + 1)]


def test_integers_use_all_64_bits():
    sample = empty(2000, dtype=torch.long).random_(-(2**63), None)
    assert_follows(sample >> 56, between(-128, 128))
    assert_follows(sample & 255, between(0, 256))


def test_certain_coins():
    p = torch.tensor([0.0, 1.0], device="tenon").repeat(COUNT)
    assert torch.equal(p.bernoulli(), p)


def test_a_permutation_is_uniform():
    with on_the_device("randperm.generator_out"):
        order = torch.randperm(COUNT, device="tenon").cpu()
    assert torch.equal(order.sort().values, torch.arange(COUNT))
    assert_follows(order[:1000], between(0, COUNT))
    assert_follows(order.diff() > 0, between(0, 2))


@pytest.mark.parametrize("replacement", [False, True])
def test_categories_follow_their_weights(replacement):
    weights = torch.tensor([0, 3, 0, 1, 6, 0.0])
    with on_the_device("multinomial"):
        drawn = weights.to("tenon").expand(COUNT, 6).multinomial(3, replacement).cpu()
    assert_follows(drawn[:, 0], lambda x: weights.cumsum(0)[x.long()] / 10)
    assert drawn.unique().tolist() == [1, 3, 4]
    if not replacement:
        assert drawn.sort().values.unique(dim=0).tolist() == [[1, 3, 4]]
        assert_follows(drawn[drawn[:, 0] == 4, 1], lambda x: torch.where(x == 1, 0.75, 1))


@pytest.mark.parametrize("samples", [1, 500])
def test_a_vocabulary_gives_only_the_tokens_that_are_allowed(samples):
    weights = torch.zeros(2, 50257, dtype=torch.bfloat16, device="tenon")
    weights[:, 7::10_000] = 1e-20
    torch.manual_seed(3)
    drawn = weights.multinomial(samples, replacement=True)
    assert (drawn.cpu() % 10_000).unique().tolist() == [7]
    torch.manual_seed(3)
    assert torch.equal(weights.multinomial(samples, replacement=True), drawn)


@pytest.mark.parametrize("weights", [[0.0, 0], [1, -1.0], [1, NAN], [1, INF]])
def test_bad_weights_are_refused(weights):
    with raises_by_the_next_wait(RuntimeError, "probability tensor"):
        torch.tensor(weights, device="tenon").multinomial(1)


def test_bad_parameters_are_refused():
    with raises_by_the_next_wait(RuntimeError, "p_in"):
        empty(2).fill_(1.5).bernoulli()
    with raises_by_the_next_wait(RuntimeError, "std >= 0"):
        torch.normal(0.0, empty(2).fill_(-1))
    with pytest.raises(RuntimeError, match="out of bounds"):
        empty(2, dtype=torch.int8).random_(300)
