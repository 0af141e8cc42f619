"""Rounding weights so that their errors cancel along the directions in which the inputs vary most.

A weight's error is the same for every token, so unlike that of an activation it does not average out. This is
GPTQ with the Hessian I + AAᵀ, where A holds a few principal components. Those are small enough to be stored
with the other statistics, and the rounding is fast enough to be repeated on each load.
"""

from dataclasses import dataclass

import numpy as np

from resift.engines.native.blas import limit_blas_threads
from resift.inputs.sequences import FloatArray

COMPONENT_COUNT = 64
_BLOCK_SIZE = 32
"""Input channels that are rounded together."""


@limit_blas_threads()
def find_principal_components(deviations: FloatArray, scales: FloatArray) -> FloatArray:
    """F of [at most COMPONENT_COUNT, channels], where FᵀF is near the covariance of the rows of `deviations`.

    Channels count in units of `scales`, and no row counts more than the median one. It is a randomized SVD.
    """
    rows = deviations / scales
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    rows *= np.minimum(1, np.median(norms) / (norms + 1e-20))
    components = np.random.default_rng(0).standard_normal((COMPONENT_COUNT, rows.shape[1]), np.float32)
    for _ in range(3):
        components = np.linalg.qr(rows @ components.T).Q.T @ rows
    return np.asarray(components * scales / len(rows) ** 0.5, np.float32)


@dataclass(frozen=True)
class CompensatedRounding:
    components: FloatArray
    """[blocks, _BLOCK_SIZE, components]: A, by block of channels."""
    gains: FloatArray
    """[blocks, components, _BLOCK_SIZE]: from the error so far to a block's part of the least correction."""

    @classmethod
    def from_components(cls, components: FloatArray) -> CompensatedRounding:
        """`components` is [components, channels], in units of a channel's typical standard deviation."""
        padded = np.pad(components.T, ((0, -components.shape[1] % _BLOCK_SIZE), (0, 0)))
        blocks = padded.reshape(-1, _BLOCK_SIZE, len(components))
        remaining = (blocks.mT @ blocks)[::-1].cumsum(axis=0, dtype=np.float64)[::-1]
        gains = np.linalg.solve(remaining + np.eye(len(components)), blocks.mT)
        return cls(blocks, gains.astype(np.float32))

    def round_weights(self, weights: FloatArray) -> None:
        """In place, to integers. No weight moves by more than 1."""
        error = np.zeros((len(weights), self.gains.shape[1]), np.float32)
        for block, (components, gain) in enumerate(zip(self.components, self.gains, strict=True)):
            columns = weights[:, block * _BLOCK_SIZE : (block + 1) * _BLOCK_SIZE]
            width = columns.shape[1]
            rounded = np.rint(columns - (error @ gain[:, :width]).clip(-0.5, 0.5))
            error += (rounded - columns) @ components[:width]
            columns[...] = rounded
