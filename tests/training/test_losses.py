from math import log
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from resift.training.losses import compute_group_losses
from resift.training.options import LossName

LOSSES = get_args(LossName)


def compute_loss(name, scores, mask=None, teacher=None, **options):
    mask = torch.ones_like(scores, dtype=torch.bool) if mask is None else mask
    return compute_group_losses(
        name, scores, mask, torch.ones_like(scores) if teacher is None else teacher, **options
    )


# With scores ln 3, 0 and ln 6, the sigmoids are 3/4, 1/2 and 6/7, and the differences are ln 3 and −ln 2.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("infonce", -log(3 / 10)),
        ("pointwise", -(log(3 / 4) + log(1 / 2) + log(1 / 7)) / 3),
        ("pairwise", -(log(3 / 4) + log(3 / 9)) / 2),
        ("bertlets", (0 + 0.2 - (1 / 3 - 2 / 3)) / 2),
        ("margin-mse", ((log(3) - 2) ** 2 + (-log(2) - 1) ** 2) / 2),
        ("infonce-margin-mse", -log(3 / 10) + 0.1 * ((log(3) - 2) ** 2 + (-log(2) - 1) ** 2) / 2),
    ],
)
def test_losses_match_closed_form_values(name, expected):
    scores = torch.tensor([[log(3), 0, log(6)]])
    teacher = torch.tensor([[5.0, 3, 4]])
    assert compute_loss(name, scores, teacher=teacher).item() == pytest.approx(expected)


def test_the_margin_is_settable():
    assert compute_loss("bertlets", torch.tensor([[log(3), 0]]), margin=0.9).item() == pytest.approx(
        0.9 - 0.5
    )


@pytest.mark.parametrize("name", LOSSES)
@given(st.lists(st.floats(-30, 30), min_size=1, max_size=5), st.floats(-1e4, 1e4))
def test_padding_changes_neither_loss_nor_gradient(name, values, padding):
    unpadded = torch.tensor([values], requires_grad=True)
    padded = torch.tensor([values + [padding] * (7 - len(values)), list(range(7))], requires_grad=True)
    mask = torch.arange(7) < torch.tensor([[len(values)], [7]])
    expected = compute_loss(name, unpadded)[0]
    actual = compute_loss(name, padded, mask)[0]
    (expected + actual).backward()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(padded.grad[mask][: len(values)], unpadded.grad[0])
    assert not padded.grad[0, len(values) :].any() and not padded.grad[1].any()


@pytest.mark.parametrize("name", LOSSES)
def test_no_negative_and_bf16_give_a_finite_loss_in_fp32(name):
    scores = torch.tensor([[300.0, 0], [-300, 300]], dtype=torch.bfloat16, requires_grad=True)
    values = compute_loss(name, scores, torch.tensor([[True, False], [True, True]]))
    values.sum().backward()
    assert values.dtype == torch.float32 and values[0] == 0 and values[1] > 1
    assert values.isfinite().all() and scores.grad.isfinite().all()
