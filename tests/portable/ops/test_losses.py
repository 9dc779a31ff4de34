"""The common losses, and the rare forms of softmax."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import needs_compiler, observe
from tests.portable.ops.cases import (
    FLOATS,
    assert_covers,
    assert_near,
    case,
    check,
    converted,
    each,
    leaf,
    on_the_device,
    raises_by_the_next_wait,
    real,
    whole,
)

pytestmark = needs_compiler

X, Y = leaf(6, 5), real(6, 5, seed=1)
P, Q = (X.detach().sigmoid() * 0.9).requires_grad_(), Y.sigmoid()
REDUCTIONS = ("none", "mean", "sum")
PIXELS = whole(0, 4, 2, 3, 5)
SCORES, LABELS = leaf(9, 4, 5), torch.tensor([[1, 1, 2], [3, 4, 0], [2, 0, 0], [4, 4, 4]])


def ctc(scores, labels, times, lengths, **options):
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return F.ctc_loss(wide.log_softmax(2), labels, times, lengths, **options).to(scores.dtype)


CASES = [
    *(
        each_case
        for how in REDUCTIONS
        for each_case in (
            case("mse_loss mse_loss_backward", F.mse_loss, X, leaf(6, 5, seed=1), reduction=how),
            case(
                "smooth_l1_loss smooth_l1_loss_backward.grad_input",
                F.smooth_l1_loss,
                X,
                Y,
                reduction=how,
                beta=0.5,
            ),
            case(
                "huber_loss huber_loss_backward.out", F.huber_loss, X, Y, reduction=how, delta=0.5
            ),
            case(
                "binary_cross_entropy binary_cross_entropy_backward",
                F.binary_cross_entropy,
                P,
                Q,
                Q[0],
                reduction=how,
            ),
            case(
                "nll_loss_forward nll_loss_backward",
                F.nll_loss,
                leaf(5),
                torch.tensor(3),
                reduction=how,
            ),
            case(
                "nll_loss2d_forward nll_loss2d_backward",
                F.nll_loss,
                leaf(2, 4, 3, 5),
                PIXELS,
                Q[0, :4],
                ignore_index=1,
                reduction=how,
                roundings=2,
            ),
            case(
                "_ctc_loss _ctc_loss_backward",
                ctc,
                SCORES,
                LABELS,
                (9, 6, 1, 8),
                (3, 2, 0, 3),
                reduction=how,
            ),
        )
    ),
    case("mse_loss", F.mse_loss, real(0), real(0)),
    case(
        "binary_cross_entropy",
        F.binary_cross_entropy,
        torch.tensor([0.0, 1]),
        torch.tensor([1.0, 0]),
    ),
    case(
        "_ctc_loss",
        ctc,
        SCORES,
        torch.tensor([0, 0, 1, 3, 3, 3]).int(),
        (9, 0, 2, 4),
        (2, 0, 1, 3),
        blank=2,
        zero_infinity=True,
    ),
    case("_ctc_loss", ctc, SCORES.detach(), LABELS, (2, 0, 9, 4), (3, 2, 1, 3), reduction="none"),
    case("_softmax _softmax_backward_data", torch.softmax, leaf(), 0),
    case("_log_softmax _log_softmax_backward_data", torch.log_softmax, leaf(3, 0), 1),
]


@FLOATS
@each(CASES)
def test_matches_float64(call, dtype):
    call.check(dtype)


def test_every_operator_has_a_case():
    assert_covers("Losses", CASES)


@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss])
def test_a_float32_target_beside_a_16_bit_prediction(loss):
    x = X.detach().bfloat16().requires_grad_()
    want, _, (slope,) = observe(loss, converted((x, Y), torch.float64), {}, "cpu")
    with on_the_device():
        got, _, (grad,) = observe(loss, (x, Y), {}, "tenon")
    assert (got.dtype, grad.dtype) == (torch.float32, torch.bfloat16)
    assert_near(got, want)
    assert_near(grad, slope)


def test_a_probability_above_one_is_refused():
    with raises_by_the_next_wait(RuntimeError, "between 0 and 1"):
        F.binary_cross_entropy(Q.to("tenon") + 1, Q.to("tenon"))


def test_a_bad_class_is_an_index_error():
    with raises_by_the_next_wait(IndexError, "out of bounds"):
        F.nll_loss(real(2, 4, 3, 5).to("tenon"), PIXELS.to("tenon") + 1)
    with raises_by_the_next_wait(IndexError, "out of bounds"):
        ctc(SCORES.to("tenon"), LABELS.to("tenon") + 1, (9,) * 4, (3,) * 4)


@pytest.mark.sweep
@FLOATS
def test_real_sizes(dtype):
    check(F.mse_loss, leaf(8, 3, 224, 224), real(8, 3, 224, 224, seed=1), dtype=dtype)
    check(F.nll_loss, leaf(2, 21, 224, 224), whole(0, 21, 2, 224, 224), dtype=dtype, roundings=2)


@pytest.mark.sweep
def test_an_utterance_of_a_real_length():
    # Paths' scores near -1000 have float32 errors of 1e-4, as they do in ATen.
    check(ctc, leaf(300, 16, 32), whole(1, 32, 16, 70), (300,) * 16, (70,) * 16, roundings=100)
