"""What PyTorch and libraries ask of any device but the CPU, because CUDA has it."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from tests.support import assert_matches, put, ramp


def assert_trains_alike(module, call, **tolerance):
    """`call(module, make)` gives the same results and parameter gradients on both sides."""
    sides = []
    for each, make in ((copy.deepcopy(module).tenon(), put), (module, torch.clone)):
        results = [x for x in tree_leaves(call(each, make)) if x.is_floating_point()]
        sum(x.square().sum() for x in results).backward()
        sides.append(results + [param.grad for param in each.parameters()])
    for got, want in zip(*sides, strict=True):
        assert_matches(got, want, **tolerance)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind, bias):
    x = torch.randn(5, 3, 4, dtype=torch.float64)
    module = kind(4, 6, num_layers=2, bidirectional=True, bias=bias).double()
    assert_trains_alike(module, lambda each, make: each(make(x)))


def test_lstm_on_packed_sequences():
    x, lengths = torch.randn(5, 3, 4), torch.tensor([2, 5, 3])

    def call(lstm, make):
        packed = nn.utils.rnn.pack_padded_sequence(make(x), lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0]

    assert_trains_alike(nn.LSTM(4, 6), call)


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad]
)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients(kind, optimizer):
    def train(table, make):
        stepper = optimizer(table.parameters(), lr=0.1)
        for _ in range(2):
            stepper.zero_grad()
            for rows in ([[1, 4, 1]], [[4, 0, 6]]):
                table(make(torch.tensor(rows))).square().sum().backward()
            assert table.weight.grad.is_sparse
            stepper.step()
        return table.weight

    table = kind(7, 3, sparse=True)
    assert_matches(train(copy.deepcopy(table).tenon(), put), train(table, torch.clone))


def test_sparse_tensors_move_and_compute():
    dense = ramp(4, 3) * (ramp(4, 3) % 3 == 0)
    sparse = dense.to_sparse().tenon()
    assert_matches(sparse.to_dense(), dense)
    assert_matches(torch.sparse.mm(sparse, put(ramp(3, 2))), dense @ ramp(3, 2))
    assert_matches(put(dense).to_sparse().mul_(2).add_(sparse).coalesce(), (3 * dense).to_sparse())
    elsewhere = sparse.to("tenon:1").clone()
    assert elsewhere.device == elsewhere._values().device == torch.device("tenon:1")
    assert_matches(elsewhere.to_dense(), dense)


def test_sparse_tensors_live_on_a_device_that_is_not_current():
    dense, there = ramp(2, 3).triu(), torch.device("tenon:1")
    moved = put(dense).to_sparse().to(there)
    empty = torch.zeros(2, 3, layout=torch.sparse_coo, device=there)
    for sparse in (moved, dense.to_sparse().to(there), moved.clone(), empty.add_(moved)):
        assert {sparse.device, sparse._indices().device, sparse._values().device} == {there}
        assert_matches(sparse.to_dense(), dense)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("device", ["cpu", "tenon:1"])
def test_nested_tensors_move(device):
    nested = torch.nested.nested_tensor([ramp(2), ramp(3)], device="tenon")
    parts = nested.to(device).unbind()
    assert [part.tolist() for part in parts] == [[1, 2], [1, 2, 3]]
    assert parts[0].device == torch.ones_like(nested, device=device).device == torch.device(device)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("draw", [torch.randn_like, F.dropout])
def test_nested_tensors_draw_from_the_devices_generator(draw):
    nested = torch.nested.nested_tensor([ramp(20), ramp(30)], device="tenon")
    state = torch.tenon.get_rng_state()
    first = draw(nested).unbind()
    torch.tenon.set_rng_state(state)
    assert torch.equal(draw(nested).unbind()[1], first[1])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_encoder_in_eval_mode_with_padding():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [3]])
    with torch.no_grad():
        want = encoder(x, src_key_padding_mask=padding)
        assert_matches(encoder.tenon()(put(x), src_key_padding_mask=put(padding)), want)


def test_the_steps_of_sync_batch_norm_make_batch_norm():
    x, grad = torch.randn(7, 3, 4).requires_grad_(), torch.randn(7, 3, 4)
    norm = nn.BatchNorm1d(3, momentum=0.3)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    ours = copy.deepcopy(norm).tenon().requires_grad_(False)
    want = norm(x)
    want.backward(grad)

    parts, grads = put(x.detach()).split([5, 2]), put(grad).split([5, 2])
    counts = put(torch.tensor([5.0 * 4, 2 * 4]))
    stats = [torch.batch_norm_stats(part, norm.eps) for part in parts]
    means, invstds = (torch.stack(each) for each in zip(*stats, strict=True))
    mean, invstd = torch.batch_norm_gather_stats_with_counts(
        parts[0], means, invstds, ours.running_mean, ours.running_var, 0.3, norm.eps, counts
    )
    got = [torch.batch_norm_elemt(p, ours.weight, ours.bias, mean, invstd, norm.eps) for p in parts]
    assert_matches(torch.cat(got), want)
    assert_matches(ours.running_mean, norm.running_mean)
    assert_matches(ours.running_var, norm.running_var)

    saved = [(g, part, mean, invstd, ours.weight) for g, part in zip(grads, parts, strict=True)]
    reduced = [torch.batch_norm_backward_reduce(*each, True, True, True) for each in saved]
    total, moment, grad_weight, grad_bias = (sum(each) for each in zip(*reduced, strict=True))
    got = [torch.batch_norm_backward_elemt(*each, total, moment, counts.int()) for each in saved]
    assert_matches(torch.cat(got), x.grad)
    assert_matches(grad_weight, norm.weight.grad)
    assert_matches(grad_bias, norm.bias.grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_products_with_a_float32_result(dtype):
    a, b, bias = torch.randn(2, 5, 7).to(dtype), torch.randn(2, 7, 3).to(dtype), torch.randn(3)
    want = a.float() @ b.float()
    a, b = put(a), put(b)
    assert_matches(torch.bmm(a, b, torch.float32), want)
    assert_matches(torch.mm(a[0], b[0], torch.float32, out=put(torch.empty(0))), want[0])
    assert_matches(torch.addmm(put(bias), a[0], b[0], torch.float32, alpha=2), bias + 2 * want[0])
    assert_matches(torch.baddbmm(put(bias), a, b, torch.float32, beta=3), 3 * bias + want)
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        torch.bmm(a, b, torch.float64)


@pytest.mark.parametrize("op", [torch._softmax, torch._log_softmax])
def test_softmax_of_half_into_float32(op):
    x = torch.randn(3, 9).half().requires_grad_()
    ours = put(x.detach()).requires_grad_()
    got, want = op(ours, 1, True), op(x.float(), 1, False)
    assert_matches(got, want)
    got.square().sum().backward()
    want.square().sum().backward()
    assert_matches(ours.grad, x.grad)


def test_fused_dropout_and_its_backward():
    x = put(ramp(500))
    y, mask = torch._fused_dropout(x, 0.8)
    assert mask.dtype == torch.uint8
    assert 350 < mask.sum() < 450
    assert_matches(y, ramp(500) * mask.cpu() / 0.8)
    assert_matches(torch._masked_scale(x, mask, 1.25), y.cpu())


@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (lambda x: F.avg_pool3d(x, 2), torch.float16),
        (lambda x: F.avg_pool3d(x, 2), torch.bfloat16),
        (lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True), torch.half),
        (lambda x: torch.view_as_real(torch.fft.rfft(x)), torch.float16),
        (lambda x: torch.view_as_real(torch.view_as_complex(x[..., :2]).exp()), torch.float16),
    ],
)
def test_16_bit_kernels_that_only_cuda_has(op, dtype):
    x = torch.randn(2, 4, 4, 8).to(dtype)
    assert_matches(op(put(x)), op(x.float()).to(dtype))


def test_other_dtypes_that_only_cuda_has():
    flags = torch.tensor([[True, False], [True, True]])
    assert_matches(put(flags).abs(), flags)
    assert_matches(put(flags).trace(), torch.tensor(2))
    assert_matches(put(torch.tensor([0, 2, 2, 3])).histc(4, 0, 4), torch.tensor([1, 0, 2, 1]))
    z = torch.tensor([[1 + 2j, complex("nan")], [3j, 4]])
    assert_matches(put(z).nansum(1), torch.tensor([1 + 2j, 4 + 3j]))


@pytest.mark.parametrize("kind", ["flash", "efficient"])
def test_cudas_attention_operators(kind):
    inputs = [torch.randn(2, 3, 9, 8, requires_grad=True) for _ in range(3)]
    ours = [put(x.detach()).requires_grad_() for x in inputs]
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")
    extra = () if kind == "flash" else (None, True)
    got, logsumexp = op(*ours, *extra, is_causal=True)[:2]
    scores = (inputs[0] @ inputs[1].mT / 8**0.5).masked_fill(
        torch.ones(9, 9).triu(1) > 0, -torch.inf
    )
    want = scores.softmax(-1) @ inputs[2]
    assert_matches(got, want)
    assert_matches(logsumexp, scores.logsumexp(-1))
    got.square().sum().backward()
    want.square().sum().backward()
    for x, reference in zip(ours, inputs, strict=True):
        assert_matches(x.grad, reference.grad)
    dropped, same = op(*ours, *extra, is_causal=True, dropout_p=0.5)[:2]
    assert not torch.allclose(dropped, got)
    assert_matches(same, scores.logsumexp(-1))


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention_runs_where_a_script_allows_one_fused_backend(backend):
    x = torch.randn(1, 2, 5, 8)
    want, ours = F.scaled_dot_product_attention(x, x, x), [put(x)] * 3
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        assert_matches(F.scaled_dot_product_attention(*ours), want)
        assert_matches(F.scaled_dot_product_attention(*ours, dropout_p=1e-9), want)
    with sdpa_kernel([]), pytest.raises(RuntimeError, match="No viable backend"):
        F.scaled_dot_product_attention(*ours)


@pytest.mark.parametrize(
    ("op", "shapes", "rest"),
    [
        ("_thnn_fused_lstm_cell", [(2, 3), (2, 3), (2, 1)], ()),
        ("_thnn_fused_lstm_cell_backward_impl", [(2, 1)] * 4 + [(2, 3)], (True,)),
        ("_thnn_fused_gru_cell", [(2, 2), (2, 2), (2, 1)], ()),
        ("_thnn_fused_gru_cell_backward", [(2, 1), (2, 2)], (True,)),
        ("batch_norm_stats", [(3,)], (0.1,)),
        ("batch_norm_elemt", [(2, 3), *[(1,)] * 4], (0.1,)),
        ("_scaled_dot_product_flash_attention", [(1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 2, 4)], ()),
        ("_scaled_dot_product_flash_attention", [(1, 2, 0, 4)] * 3, ()),
    ],
)
def test_cudas_operators_name_bad_shapes(op, shapes, rest):
    with pytest.raises(RuntimeError, match=re.escape(str(list(shapes[0])))):
        getattr(torch.ops.aten, op)(*(put(ramp(*shape)) for shape in shapes), *rest)


def test_depthwise_convolution_operators():
    for op, conv, n in (
        (torch.ops.aten._conv_depthwise2d, F.conv2d, 2),
        (torch.ops.aten.conv_depthwise3d, F.conv3d, 3),
    ):
        x, weight = torch.randn(2, 3, *[5] * n), torch.randn(6, 1, *[3] * n)
        got = op(put(x), put(weight), [3] * n, None, [2] * n, [1] * n, [1] * n)
        assert_matches(got, conv(x, weight, None, 2, 1, 1, groups=3))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_an_unsupported_layout_is_named():
    with pytest.raises(NotImplementedError, match="SparseCsr"):
        put(ramp(2, 2)).to_sparse_csr()
