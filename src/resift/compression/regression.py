"""Weighted least squares from accumulated moments."""

import torch
from torch import Tensor

_DAMPING = 0.01
"""The ridge penalty, as a fraction of the inputs' mean variance."""


class Moments:
    """The weighted means and covariances of inputs x and, optionally, of targets y."""

    def __init__(self, input_size: int, target_size: int = 0) -> None:
        self._input_size = input_size
        self._total_weight = 1e-30
        self._sums = torch.zeros(input_size + target_size, dtype=torch.float64)
        self._products = torch.zeros(input_size, input_size + target_size, dtype=torch.float64)

    def add_rows(self, row_weights: Tensor, x: Tensor, y: Tensor | None = None) -> None:
        rows = x if y is None else torch.cat([x, y], 1)
        self._total_weight += float(row_weights.sum())
        self._sums += row_weights @ rows
        self._products += (x * row_weights[:, None]).T @ rows

    def get_means(self) -> tuple[Tensor, Tensor]:
        means = self._sums / self._total_weight
        return means[: self._input_size], means[self._input_size :]

    def compute_covariances(self) -> tuple[Tensor, Tensor]:
        """That of x, with the ridge penalty on its diagonal, and that between x and y."""
        means = self._sums / self._total_weight
        covariances = self._products / self._total_weight - torch.outer(means[: self._input_size], means)
        diagonal = covariances.diagonal()
        diagonal += _DAMPING * diagonal.mean().abs() + 1e-9
        return covariances[:, : self._input_size], covariances[:, self._input_size :]

    def fit_linear(self) -> tuple[Tensor, Tensor]:
        """The weight [y, x] and the bias of the ridge regression of y on x."""
        input_mean, target_mean = self.get_means()
        weight = torch.linalg.solve(*self.compute_covariances()).T
        return weight.float(), (target_mean - weight @ input_mean).float()

    def fit_diagonal(self) -> tuple[Tensor, Tensor]:
        """The scale and the bias of the regression of each channel of y on the same channel of x."""
        input_mean, target_mean = self.get_means()
        covariance, cross_covariance = self.compute_covariances()
        scale = cross_covariance.diagonal() / covariance.diagonal()
        return scale.float(), (target_mean - scale * input_mean).float()
