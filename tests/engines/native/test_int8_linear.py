"""The int8 products of training, against float64."""

import numpy as np
import pytest
import torch

from resift.engines.torch import int8_linear
from resift.engines.torch.int8_linear import apply_int8_linear, multiply_matrices


@pytest.fixture
def multiply_guarded(target, allocate_guarded, monkeypatch):
    """`multiply_matrices` with guard pages around every buffer. `transposed` selects each matrix's layout."""
    monkeypatch.setattr(
        int8_linear, "_allocate_words", lambda count: torch.from_numpy(allocate_guarded(count))
    )

    def copy_guarded(array, transposed=False):
        array = array.T if transposed else array
        copy = torch.from_numpy(allocate_guarded(array.size)).view(array.shape).copy_(torch.from_numpy(array))
        return copy.T if transposed else copy

    def multiply(left, right, bias, transposed):
        operands = map(copy_guarded, (left, right), transposed, strict=True)
        return multiply_matrices(*operands, target, copy_guarded(bias)).numpy()

    return multiply


@pytest.mark.parametrize(
    ("shape", "transposed"),
    [((1, 32, 32), (False, True)), ((77, 160, 96), (False, False)), ((96, 301, 32), (True, False))],
)
def test_products_match_numpy_for_rows_of_any_magnitude(multiply_guarded, shape, transposed):
    row_count, depth, column_count = shape
    rng = np.random.default_rng(0)
    magnitudes = 10.0 ** rng.integers(-8, 8, (row_count, 1))
    left = rng.normal(size=(row_count, depth)) * magnitudes
    right = rng.normal(size=(depth, column_count))
    actual = multiply_guarded(left, right, np.zeros(column_count), transposed)
    assert np.abs((actual - left @ right) / magnitudes).max() < 0.12 * depth**0.5


def test_sums_do_not_overflow_when_rows_align_with_columns(multiply_guarded):
    rng = np.random.default_rng(0)
    rows = rng.choice([-1.0, 1.0], (32, 256)) * (rng.random((32, 256)) < np.geomspace(0.01, 1, 32)[:, None])
    rows[:3] = [[1], [-1], [1]]
    rows[2, 2:] = 0
    left = np.vstack([rows, -rows])
    bias = np.arange(32.0)
    actual = multiply_guarded(left, rows.T, bias, (False, True))
    assert actual == pytest.approx(left @ rows.T + bias, rel=0.06, abs=1.5)


def test_a_nan_spoils_only_its_own_row(multiply_guarded):
    left = np.ones((9, 32))
    left[4, 7] = np.nan
    actual = multiply_guarded(left, np.ones((32, 32)), np.zeros(32), (False, False))
    assert (
        np.isnan(actual).all(axis=1).tolist()
        == np.isnan(actual).any(axis=1).tolist()
        == [i == 4 for i in range(9)]
    )


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.ones(5, 33), torch.ones(33, 32)),
        (torch.ones(5, 32), torch.ones(32, 33)),
        (torch.ones(5, 32), torch.ones(64, 32)),
        (torch.ones(5, 32).half(), torch.ones(32, 32)),
    ],
)
def test_other_shapes_and_types_are_refused(target, left, right):
    with pytest.raises(ValueError):
        multiply_matrices(left, right, target)


def test_gradients_match_pytorch_and_do_not_depend_on_the_thread_count():
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, gradient = (
        torch.randn(shape, generator=generator) for shape in ((131, 64), (96, 64), (96,), (131, 96))
    )
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]

    def compute_results(function):
        output = function(*inputs)
        return output, *torch.autograd.grad(output, inputs, gradient)

    results = compute_results(apply_int8_linear)
    *errors, bias_error = (
        (actual - expected).norm() / expected.norm()
        for actual, expected in zip(results, compute_results(torch.nn.functional.linear), strict=True)
    )
    assert all(1e-3 < error < 0.03 for error in errors) and bias_error < 1e-6
    thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        torch.testing.assert_close(compute_results(apply_int8_linear)[:3], results[:3], rtol=0, atol=0)
    finally:
        torch.set_num_threads(thread_count)
