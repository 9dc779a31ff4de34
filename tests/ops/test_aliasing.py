"""Views, out=, in-place writes and storages, against the CPU."""

import random
import threading

import pytest
import torch
from torch import nn

from tests.support import assert_matches, put, ramp


def on_both(body):
    """`body` takes the function that makes its tensors."""
    assert_matches(body(put), body(torch.clone))


def test_out_is_resized_and_returned():
    for op in (torch.cumsum, torch.logcumsumexp):
        out = torch.empty(0, device="tenon")
        assert op(put(ramp(3, 4)), 1, out=out) is out
        assert_matches(out, op(ramp(3, 4), 1))
    x = ramp(6) - 3
    x[4] = torch.inf
    assert_matches(put(x).abs(), x.abs())
    assert_matches(put(x).isfinite(), x.isfinite())


@pytest.mark.parametrize("length", [3, 40])
def test_out_that_is_an_empty_view_grows_without_losing_the_base(length):
    def body(make):
        base = make(ramp(8))
        torch.lgamma(make(ramp(length)), out=base[2:2])
        return base

    on_both(body)


def test_a_freed_storage_is_an_error_and_regrows_under_its_views():
    flat = put(ramp(12))
    view, storage = flat[4:10].view(2, 3), flat.untyped_storage()
    storage.resize_(200)
    assert_matches(flat, ramp(12))
    storage.resize_(0)
    for use in (view.cpu, view.lgamma, lambda: view + 1, lambda: view @ view.t()):
        with pytest.raises(RuntimeError, match=r"storage has 0|out of bounds for storage"):
            use()
    storage.resize_(48)
    flat.copy_(-ramp(12))
    assert_matches(view, -ramp(12)[4:10].view(2, 3))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: torch.lgamma(x[1:], out=x[:-1]),
        lambda x: x[:1].expand(4).mul_(2),
        lambda x: x[:1].expand(4).copy_(ramp(4)),
    ],
)
def test_overlapping_writes_are_refused(write):
    x = put(ramp(6))
    with pytest.raises(RuntimeError, match="single memory location"):
        write(x)
    assert_matches(x, ramp(6))


@pytest.mark.parametrize("write", [torch.Tensor.neg_, torch.Tensor.lgamma_, torch.Tensor.zero_])
def test_writing_a_lazy_clone_leaves_its_source(write):
    source = ramp(5).to("tenon:1")
    clone = write(source._lazy_clone())
    assert clone.untyped_storage().device == source.device
    assert_matches(source, ramp(5))
    assert_matches(clone, write(ramp(5)))


def test_conjugate_and_negative_views_copy_their_values():
    z = torch.complex(ramp(2, 3), ramp(2, 3) * 2)
    assert_matches(put(z).conj(), z.conj())
    assert_matches(put(z).conj().clone(), z.conj())
    assert_matches(put(z).conj().imag.contiguous(), z.conj().imag)
    assert_matches(put(z).conj().to("tenon:1"), z.conj())
    on_both(lambda make: make(z).conj().copy_(z).conj())
    on_both(lambda make: make(z).conj_physical_())


def test_batch_norm_updates_its_running_statistics():
    def body(make):
        mean, variance = make(torch.zeros(3)), make(torch.ones(3))
        nn.functional.batch_norm(make(ramp(4, 3).sin()), mean, variance, training=True)
        return torch.stack([mean, variance])

    on_both(body)


@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_adamw_updates_transposed_and_tiny_parameters(how):
    def body(make):
        params = [nn.Parameter(make(ramp(*shape)).t()) for shape in [(3, 5), (4,), (1, 1)]]
        optimizer = torch.optim.AdamW(params, lr=0.1, **how)
        for step in range(3):
            for param in params:
                param.grad = make((ramp(*param.t().shape) + step).sin()).t()
            optimizer.step()
        return torch.cat([param.flatten() for param in params])

    on_both(body)


VIEWS = [
    lambda x, r: x.transpose(0, -1),
    lambda x, r: x.narrow(-1, start := r.randrange(x.size(-1)), x.size(-1) - start),
    lambda x, r: x[:: r.randint(1, 3)],
    lambda x, r: x.select(0, r.randrange(len(x))) if x.dim() > 1 else x,
    lambda x, r: x.unsqueeze(r.randint(0, x.dim())),
    lambda x, r: x.diagonal(0, 0, 1) if x.dim() > 1 else x,
    lambda x, r: x.unfold(0, min(2, len(x)), 3),
    lambda x, r: x.flatten(),
]
WRITES = [
    lambda x, r: x.zero_(),
    lambda x, r: x.fill_(r.randint(-9, 9)),
    lambda x, r: x.add_(x.flip(0), alpha=r.randint(-1, 1)),
    lambda x, r: x.mul_(x.sign()),
    lambda x, r: x.remainder_(r.randint(2, 9)),
    lambda x, r: x.copy_(ramp(*x.shape).double()),
    lambda x, r: x.copy_(x[..., :1].long()),
    lambda x, r: x.masked_fill_(x > r.randint(0, 50), 3),
    lambda x, r: x.index_fill_(0, torch.tensor([r.randrange(len(x))], device=x.device), -7),
    lambda x, r: torch.cumsum(x.clamp(-5, 5), 0, out=x),
]


@pytest.mark.parametrize("seed", range(25))
def test_random_chains_of_views_and_writes(seed):
    def body(make):
        draw, base = random.Random(seed), make(ramp(6, 5, 7))
        for _ in range(12):
            view = base
            for _ in range(draw.randint(0, 4)):
                view = draw.choice(VIEWS)(view, draw)
            draw.choice(WRITES)(view, draw)
        return base

    on_both(body)


def test_writes_through_reinterpreted_views():
    def body(make):
        base = make(ramp(4, 6))
        torch.view_as_complex(base.view(12, 2))[3:5].mul_(1j)
        base.view(torch.int32)[3, ::2].bitwise_and_(0x7F000000)
        base.as_strided((2, 2), (7, 2), 1).zero_()
        return base

    on_both(body)


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_four_threads_sharing_weights_get_the_single_thread_results():
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Mish(), nn.Linear(32, 4)).tenon()
    inputs = [torch.randn(8, 16, device="tenon") for _ in range(4)]

    def gradients(x):
        found = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
        return torch.cat([each.flatten() for each in found]).cpu()

    alone = [gradients(x) for x in inputs]
    together = [[] for _ in inputs]

    def work(index):
        # Two threads share the default stream, and two have their own.
        with torch.tenon.stream(torch.tenon.Stream() if index % 2 else None):
            together[index] += [gradients(inputs[index]) for _ in range(15)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for want, got in zip(alone, together, strict=True):
        assert [torch.equal(each, want) for each in got] == [True] * 15


@pytest.mark.sweep
def test_tensors_past_two_to_the_31_elements():
    count = 2**31 + 1000
    x = torch.zeros(count, dtype=torch.uint8, device="tenon")
    x[-3:] = torch.tensor([5, 9, 7], dtype=torch.uint8)
    x.add_(1)
    assert x.argmax().item() == count - 2
    assert x.clone()[-4:].tolist() == [1, 6, 10, 8]
    assert x.cpu()[-1] == 8
    del x
    torch.tenon.empty_cache()
